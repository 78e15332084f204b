"""`relume generate`: one answer, streamed."""

import io
import sys
from typing import Annotated

from typer import Argument, Option

from relume.cli.options import (
    ChatOptions,
    GenerationOptions,
    ModelArgument,
    ModelOptions,
    Raw,
    template_property,
    warn_of_no_template,
    with_option_groups,
)
from relume.cli.terminal import is_terminal, note, show_answer, timings
from relume.types.errors import InputError
from relume.types.statuses import GenerationFinishReason

MAX_PROMPT = 2**24  # characters


@with_option_groups
def generate(
    model: ModelArgument,
    prompt: Annotated[str | None, Argument(help="Read from standard input if absent.")] = None,
    *,
    image: Annotated[list[str] | None, Option(metavar="PATH", help="A picture to ask about. May be repeated.")] = None,
    chat: ChatOptions,
    raw: Raw = False,
    generation: GenerationOptions,
    options: ModelOptions,
) -> None:
    """Answer one prompt. The text goes to standard output, and timings to standard error."""
    from relume.answers.answer_format import AnswerFormat
    from relume.answers.plain_thoughts import PlainThoughts
    from relume.engine.cache.disk.ending import written_before_the_end
    from relume.pipelines.llm import LLMPipeline
    from relume.pipelines.vlm import VLMPipeline

    chat.refuse_with(raw)
    fields = generation.fields()
    properties = options.properties(interactive=True) | template_property(chat.chat_template)
    text = _read_prompt() if prompt is None else prompt
    if not text:
        raise InputError("the prompt is empty; give one as an argument or on standard input")
    if image:
        from relume.prompts.picture import PictureReader

        fields["images"] = PictureReader().read(*image)  # before the load, so that a wrong path costs none
    pipeline = (VLMPipeline if image else LLMPipeline)(model, **properties)
    options.report(pipeline.get_metrics().load_report)
    chat.check_template(template := pipeline.get_tokenizer().chat_template)
    if not (template or raw):
        warn_of_no_template(model)
    given = chat.history(text) if chat.given else [text]
    thoughts = PlainThoughts(AnswerFormat(pipeline.get_tokenizer()))

    def show(piece: str) -> None:
        show_answer(piece if raw else thoughts.rewrite(piece))

    with written_before_the_end():
        result = pipeline.generate(given, streamer=show, apply_chat_template=not raw, **fields)
        show_answer(thoughts.rewrite("", final=True) + "\n")
        cut = " (cut off at the length limit)" if result.finish_reasons[0] == GenerationFinishReason.LENGTH else ""
        summary = timings(result.perf_metrics, result.extended_perf_metrics)
        note(f"load: {result.perf_metrics.get_load_time() / 1000:.2f} s | {summary}{cut}")


def _read_prompt() -> str:
    if sys.stdin is None:
        return ""
    if is_terminal("stdin"):
        note("Type the prompt, then Ctrl-D.")
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read(MAX_PROMPT + 1)
    except UnicodeError:
        raise InputError("standard input is not UTF-8 text; save the prompt as UTF-8") from None
    if "\0" in text:
        raise InputError("standard input has a NUL character; remove it or, if the prompt is UTF-16, save it as UTF-8")
    if len(text) > MAX_PROMPT:
        raise InputError(f"standard input holds over {MAX_PROMPT:,} characters; shorten the prompt")
    return text.rstrip("\n")  # as a shell does for "$(cat file)"
