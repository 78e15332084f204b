"""`relume generate`: one answer, streamed."""

from typing import Annotated

from typer import Argument, Option

from relume.cli.documents import STANDARD_INPUT, UnreadInput, read_documents, read_standard_input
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
from relume.cli.terminal import note, show_answer, timings
from relume.types.errors import InputError
from relume.types.statuses import GenerationFinishReason


@with_option_groups
def generate(
    model: ModelArgument,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="Without it and --file, it is read from standard input.")
    ] = None,
    *,
    file: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="A text file to put before the prompt; - is standard input. May be repeated."),
    ] = None,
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
    sources = file or ([STANDARD_INPUT] if prompt is None else [])
    other_files = [str(path) for path in (*(image or ()), generation.json_schema, chat.chat_template) if path]
    unread = UnreadInput([*sources, *other_files])
    documents = read_documents(file or ())
    question = read_standard_input() if prompt is None and not file else prompt
    unread.warn()
    if not (documents or question):
        raise InputError("the prompt is empty; give one as an argument or on standard input")
    if image:
        from relume.prompts.picture import PictureReader

        fields["images"] = PictureReader().read(*image)  # before the load, so that a wrong path costs none
    pipeline = (VLMPipeline if image else LLMPipeline)(model, **properties)
    options.report(pipeline.get_metrics().load_report)
    chat.check_template(template := pipeline.get_tokenizer().chat_template)
    if not (template or raw):
        warn_of_no_template(model)
    if raw or not template:  # a template's messages are kept plain anyway
        documents = pipeline.get_tokenizer().escape_control_tokens(documents)
    text = "\n\n".join(filter(None, (documents, question)))
    given = chat.history(text) if chat.given else [text]
    if documents and image and template and not raw:  # in parts, so that nothing in a document is a picture's tag
        pictures = [{"type": "image", "image": picture} for picture in fields.pop("images")]
        given = chat.history([{"role": "user", "content": [*pictures, {"type": "text", "text": text}]}])
    unread.warn()
    thoughts = PlainThoughts(AnswerFormat(pipeline.get_tokenizer()))

    def show(piece: str) -> None:
        show_answer(piece if raw else thoughts.rewrite(piece))

    with written_before_the_end():
        result = pipeline.generate(given, streamer=show, apply_chat_template=not raw, **fields)
        show_answer(thoughts.rewrite("", final=True) + "\n")
        cut = " (cut off at the length limit)" if result.finish_reasons[0] == GenerationFinishReason.LENGTH else ""
        summary = timings(result.perf_metrics, result.extended_perf_metrics)
        note(f"load: {result.perf_metrics.get_load_time() / 1000:.2f} s | {summary}{cut}")
        unread.warn(last_time=True)
