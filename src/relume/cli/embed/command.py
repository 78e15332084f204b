"""`relume embed`: a vector for each text."""

import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from enum import StrEnum
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from relume.cli.batch.reading import Format, InputFile
from relume.cli.embed.reading import STANDARD_INPUT, Text, open_texts
from relume.cli.options import LoadingOptions, ModelArgument, Pooling, with_option_groups
from relume.cli.terminal import note
from relume.types.errors import ContextLengthError, InputError
from relume.types.settings import require

if TYPE_CHECKING:
    from relume.cli.embed.writing import Vectors
    from relume.engine.submission import Submission
    from relume.runtime.retriever import Retriever

_TEXTS_AT_ONCE = 512


class Role(StrEnum):
    QUERY = "query"
    DOCUMENT = "document"


@with_option_groups
def embed(
    model: ModelArgument,
    texts: Annotated[list[str] | None, Argument(metavar="TEXT", help="Default: standard input's lines.")] = None,
    *,
    source: Annotated[Path | None, Option("--input", "-i", help="Text lines, JSON Lines or CSV.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A .npy file, or JSON Lines. Default: standard output.")
    ] = None,
    input_format: Annotated[Format | None, Option("--format", help="Default: by the suffix, else text.")] = None,
    column: Annotated[str | None, Option(help="The column or key that holds the text. Default: text.")] = None,
    id_column: Annotated[str | None, Option(help="The column or key that names a row. Default: id.")] = None,
    encoding: Annotated[str | None, Option(help="Of the input. Default: UTF-8.")] = None,
    role: Annotated[Role | None, Option("--as", help="Put the model's prompt for such texts before each.")] = None,
    prompt: Annotated[str | None, Option(help="Put this before each text instead.")] = None,
    truncate: Annotated[bool, Option("--truncate", help="Cut a text that is too long, and do not stop.")] = False,
    max_length: Annotated[int | None, Option(help="In tokens. Default: the model's limit.", min=1)] = None,
    dimensions: Annotated[int | None, Option(help="Keep this many of a vector's first values.", min=1)] = None,
    pooling: Pooling = None,
    normalize: Annotated[
        bool | None, Option("--normalize/--no-normalize", help="To length 1. Default: as the model does.")
    ] = None,
    options: LoadingOptions,
) -> None:
    """Turn texts into vectors, with an embedding model."""
    from relume.cli.embed.writing import write_vectors
    from relume.runtime.properties import read_properties
    from relume.runtime.retriever import Retriever

    of_files = {"--input": source, "--format": input_format, "--column": column, "--id-column": id_column}
    for flag, value in (of_files | {"--encoding": encoding}).items():
        require(not texts or value is None, f"give texts or {flag}, not both; a file goes after --input")
    require(role is None or prompt is None, "give --as or --prompt, not both")
    if source and output and source.is_file() and output.exists():
        require(not source.samefile(output), f"{output} is the input; write to another file")
    if texts and len(texts) == 1 and os.path.isfile(texts[0]):  # noqa: PTH113 - Path.is_file raises on a long text
        note(f"warning: embedding the name {texts[0]!r}; for that file's texts, give --input", dim=False)
    properties = read_properties((), (), options.properties())
    given = [Text(number, text, f"text {number}") for number, text in enumerate(texts or (), 1)]
    file = InputFile(source or STANDARD_INPUT, input_format, column, id_column, encoding or "utf-8-sig")
    with nullcontext(given) if given else open_texts(file) as rows:
        if not (count := sum(1 for _ in rows)):  # a bad row shows now, not hours later
            raise InputError(f"{source or 'standard input'} holds no texts")
        retriever = Retriever.load(model, properties, "embed")
        options.report(retriever.load_report)
        if role and not any(retriever.settings.prompts.values()):
            note(f"warning: {retriever.name} lists no prompts; if its card asks for one, give --prompt", dim=False)
        settings: dict[str, Any] = {"role": role, "prompt": prompt, "truncate": truncate, "pooling": pooling}
        settings |= {"dimensions": dimensions, "normalize": normalize}
        settings["max_length"] = retriever.length_limit(max_length, "--max-length")
        started = perf_counter()
        write_vectors(_vectors(retriever, rows, count, settings), count, output)
    if output:
        note(f"Wrote {count:,} vector{'s' * (count != 1)} to {output} in {perf_counter() - started:.1f} s.")


def _vectors(retriever: "Retriever", texts: Iterable[Text], count: int, settings: dict[str, Any]) -> "Vectors":
    left: Iterator[Text] = iter(texts)
    while some := list(islice(left, _TEXTS_AT_ONCE)):
        requests = retriever.run([_submission(retriever, text, settings) for text in some])
        yield from ((text.id, retriever.vector(request)) for text, request in zip(some, requests, strict=True))
        count -= len(some)
    if count:
        raise InputError("the input changed while it was read; run the command again")


def _submission(retriever: "Retriever", text: Text, settings: dict[str, Any]) -> "Submission":
    try:
        retriever.engine.check(submission := retriever.embedding(text.text, **settings))
    except ContextLengthError:
        raise InputError(
            f"{text.place} has more than the {settings['max_length']} tokens that fit; shorten it, or give --truncate"
        ) from None
    except InputError as error:
        raise InputError(f"{text.place}: {error}") from None
    return submission
