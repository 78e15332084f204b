"""`relume batch`: many prompts from a file, with the answers in another."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Option

from relume.cli.batch.prompt_template import PromptTemplate
from relume.cli.batch.reading import WORKBOOK_SUFFIXES, Format, InputFile
from relume.cli.options import (
    RANDOM_SEED,
    ChatOptions,
    GenerationOptions,
    ModelArgument,
    ModelOptions,
    Raw,
    RayOptions,
    template_property,
    warn_of_no_template,
    with_option_groups,
)
from relume.cli.terminal import is_terminal, note
from relume.cli.whole_files import whole_or_not_at_all
from relume.types.errors import InputError
from relume.types.settings import require

if TYPE_CHECKING:
    from relume.runtime.properties import Properties

_Item = TypeVar("_Item")


@with_option_groups
def batch(
    model: ModelArgument,
    source: Annotated[Path, Argument(metavar="INPUT", help="Text lines, JSON Lines or CSV.")],
    output: Annotated[Path, Option("--output", "-o", help="The JSON Lines file to write, or to go on with.")],
    *,
    sheet: Annotated[
        Path | None, Option("--csv", metavar="FILE", help="Also write the input's columns and the answers as CSV.")
    ] = None,
    template: Annotated[
        str | None, Option(help='Build the prompt from columns, as in "Rate this {Product}: {Review text}".')
    ] = None,
    retry_errors: Annotated[
        bool, Option("--retry-errors", help="Answer failed, changed and inserted rows; keep the other answers.")
    ] = False,
    input_format: Annotated[Format | None, Option("--format", help="Default: by the suffix, else text.")] = None,
    column: Annotated[str | None, Option(help="The column or key that holds the prompt. Default: prompt.")] = None,
    id_column: Annotated[str | None, Option(help="The column or key that names a row. Default: id.")] = None,
    image_column: Annotated[
        str | None, Option(help="The column or key with the paths of pictures. Default: image; '' for none.")
    ] = None,
    encoding: Annotated[str, Option(help="Of the input. Default: UTF-8.", show_default=False)] = "utf-8-sig",
    concurrency: Annotated[int, Option(help="How many rows run at once.", min=1, max=4096)] = 32,
    chat: ChatOptions,
    raw: Raw = False,
    generation: GenerationOptions,
    options: ModelOptions,
    ray: RayOptions,
) -> None:
    """Answer every row of a file, in order. Run it again to go on where it stopped."""
    from relume.cli.batch.realigning import realign
    from relume.cli.batch.records import hash_files, hash_settings
    from relume.cli.batch.running import Answerer
    from relume.cli.batch.sheet import check_sheet_path, write_sheet
    from relume.cli.batch.summary import Summary
    from relume.cli.batch.watching import InputWatch
    from relume.cli.batch.writing import MismatchError, open_output
    from relume.runtime.core import Core
    from relume.runtime.properties import read_properties

    chat.refuse_with(raw)
    fields = generation.fields(default_seed=0)
    properties = read_properties((), (), options.properties() | template_property(chat.chat_template))
    require(template is None or column is None, "give --template or --column, not both")
    prompt_template = None if template is None else PromptTemplate(template)
    input_file = InputFile(source, input_format, column, id_column, encoding, image_column, prompt_template)
    input_file.require_regular()
    if sheet:
        check_sheet_path(sheet, {"the input": source, "the JSON Lines file of --output": output})
    watch = InputWatch(source)
    total = _count_rows(input_file)  # a fault of the whole file shows now, not hours later
    if output.suffix.lower() in (".csv", ".tsv", *WORKBOOK_SUFFIXES):  # scripts and files with such names must go on
        note(f"warning: {output} gets JSON Lines; for a spreadsheet, add --csv with another name", dim=False)
    settings = _prompt_settings(chat, raw, template) | _plain(fields) | _model_settings(options, properties)
    if generation.seed == RANDOM_SEED:  # the same command must go on with its file
        settings["rng_seed"] = RANDOM_SEED
    weights = _weight_files(model, options, properties)

    def answerer(core: Core) -> Answerer:
        chat.check_template(core.tokenizer.chat_template)
        return Answerer(core, fields, chat, raw, prompt_template)

    with open_output(output, hash_files(weights), hash_settings(settings)) as out, ExitStack() as stack:
        stack.enter_context(watch.blamed_for_faults())
        try:
            out.resume(input_file, retry_errors)
        except MismatchError:
            if not retry_errors:
                raise
            realign(out, input_file, settings)
            out.resume(input_file, retry_errors)
        earlier, tokens, started = out.rows - len(out.to_retry), 0, perf_counter()
        if out.rows:
            again = f"; {len(out.to_retry)} of them will be tried again" if out.to_retry else ""
            note(f"{output} already holds {out.rows} of {total} rows{again}.")
        if earlier < total:
            rows = filter(out.needs, input_file)
            if ray.replicas:
                from relume.server.cluster.launch import on_ray

                replicas = stack.enter_context(
                    on_ray(ray.ray_address, ray.replicas, model, properties, options.verbose)
                )
                from relume.cli.batch.distributed import answer_on_replicas

                report, chat_template = replicas.try_one(
                    lambda core: (answerer(core).load_report, core.tokenizer.chat_template)
                )
                answers = answer_on_replicas(replicas, answerer, rows, concurrency)
            else:
                here = answerer(core := Core.load(model, properties))
                report, chat_template = here.load_report, core.tokenizer.chat_template
                answers = here.answers(rows, concurrency)
            options.report(report)
            if not (chat_template or raw):
                warn_of_no_template(model)
            started = perf_counter()
            try:
                for row, answer in _with_progress(answers, earlier, total):
                    watch.check()
                    out.write(row, answer)
                    tokens += answer.generated_tokens
            except KeyboardInterrupt:
                note("Stopped. The answers so far are kept; run the same command again to go on.", dim=False)
                raise
        out.finish()
        watch.check(thoroughly=True)
        if out.rows != total or out.to_retry:  # it was read while it was being saved again
            raise watch.error()
        speed = f" | {tokens} tokens at {tokens / (perf_counter() - started):.1f} tokens/s" if tokens else ""
        summary = Summary(out.records())
        if sheet:
            with whole_or_not_at_all(sheet) as file:
                write_sheet(file, sheet, input_file, out.records(), settings.get("json_schema"))
                watch.check(thoroughly=True)
    if summary.failed.count == total:
        raise InputError(f'no row could be answered; see "error" in {output}')
    note(f"{total} rows in {output}{f' and {sheet}' if sheet else ''}{summary.counts}{speed}", dim=not summary.counts)
    for line in summary.advice(generation.max_new_tokens):
        note(line, dim=False)
    if summary.counts and input_file.chosen_format is Format.CSV:
        note("Row 1 is the first below the header, so a spreadsheet's numbers are higher.")


def _count_rows(input_file: InputFile) -> int:
    from relume.cli.batch.summary import SomeRows

    total, has_prompts, with_gaps = 0, False, SomeRows()
    for row in input_file:
        total, has_prompts = total + 1, has_prompts or not row.error
        if not all(row.filling.values()):
            with_gaps.add(row.number)
    if not has_prompts:
        first = next((f": in row 1, {row.error}" for row in input_file), "")
        raise InputError(f"{input_file.path} holds no prompts{first}")
    if with_gaps.count:
        note(f"warning: in {with_gaps}, a cell that --template names is empty; the prompt goes without it", dim=False)
    return total


def _prompt_settings(chat: ChatOptions, raw: bool, template: str | None) -> dict[str, Any]:
    settings: dict[str, Any] = {"system": chat.system or None, "thinking": chat.thinking, "raw": raw or None}
    return settings | {"reasoning_effort": chat.reasoning_effort, "template": template}


def _model_settings(options: ModelOptions, properties: "Properties") -> dict[str, Any]:
    """Those that change the answers."""
    settings: dict[str, Any] = {"quantize": properties.load.quantize, "max_context": options.max_context}
    settings |= {"max_image_tokens": options.max_image_tokens, "precision": properties.load.precision}
    settings["chat_template"] = properties.chat_template
    if properties.load.kv_cache_type != "f16":  # files from before there was a choice must keep their hash
        settings["kv_cache_type"] = properties.load.kv_cache_type
    if properties.adapters:
        settings["adapters"] = [
            (one.digest.hex(), alpha) for one, alpha in properties.adapters.get_adapters_and_alphas()
        ]
    return settings


def _weight_files(model: str, options: ModelOptions, properties: "Properties") -> list[Path]:
    from relume.loading.vetting import find_model

    files = [find_model(model, properties.load, with_tower=properties.tower.required).files]
    if options.mmproj is not None:
        from relume.loading.vision import find_tower

        files.append(find_tower(options.mmproj, properties.load).files)
    return [
        path for each in files for role, path in each.items() if role.startswith("weights.") and isinstance(path, Path)
    ]


def _plain(fields: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON holds them. A schema's layout does not count, but the order of its keys does: answers follow it."""
    plain = dict(fields)
    if structure := plain.pop("structured_output_config", None):
        plain["regex"] = structure.regex
        plain["json_schema"] = structure.json_schema and json.dumps(json.loads(structure.json_schema))
    return plain


def _with_progress(items: Iterable[_Item], done: int, total: int) -> Iterator[_Item]:
    if not is_terminal("stderr"):
        yield from items
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2) as progress:
        task = progress.add_task("Answering", total=total, completed=done)
        for item in items:
            yield item
            progress.advance(task)
