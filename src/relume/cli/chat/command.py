"""`relume chat`: a conversation in the terminal."""

from typer import Exit

from relume.cli.options import (
    ChatOptions,
    GenerationOptions,
    ModelArgument,
    ModelOptions,
    template_property,
    with_option_groups,
)
from relume.types.errors import ModelError


@with_option_groups
def chat(
    model: ModelArgument, *, chat_options: ChatOptions, generation: GenerationOptions, options: ModelOptions
) -> None:
    """Talk with a model. Ctrl-C ends an answer, and Ctrl-D the chat."""
    from relume.cli.chat.session import Session
    from relume.engine.cache.disk.ending import written_before_the_end
    from relume.runtime.core import Core
    from relume.runtime.properties import read_properties

    fields = generation.fields()
    properties = options.properties(interactive=True) | template_property(chat_options.chat_template)
    core = Core.load(model, read_properties((), (), properties))
    options.report(core.load_report)
    if not core.tokenizer.chat_template:
        raise ModelError(
            f"{model} has no chat template; take an instruct model, give --chat-template FILE, "
            "or use `relume generate --raw`"
        )
    chat_options.check_template(core.tokenizer.chat_template)
    with written_before_the_end():
        if not Session(core, chat_options, fields).run():
            raise Exit(1)
