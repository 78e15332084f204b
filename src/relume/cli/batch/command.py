"""`relume batch`: many prompts from a file, with the answers in another."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from relume.cli.batch.reading import Format, InputFile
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
from relume.types.errors import InputError

_Item = TypeVar("_Item")


@with_option_groups
def batch(
    model: ModelArgument,
    source: Annotated[Path, Argument(metavar="INPUT", help="Text lines, JSON Lines or CSV.")],
    output: Annotated[Path, Option("--output", "-o", help="The JSON Lines file to write, or to go on with.")],
    *,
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
    from relume.cli.batch.running import Answerer
    from relume.cli.batch.watching import InputWatch
    from relume.cli.batch.writing import hash_files, hash_settings, open_output
    from relume.loading.vetting import find_model
    from relume.runtime.core import Core
    from relume.runtime.properties import read_properties

    chat.refuse_with(raw)
    fields = generation.fields(default_seed=0)
    properties = read_properties((), (), options.properties() | template_property(chat.chat_template))
    input_file = InputFile(source, input_format, column, id_column, encoding, image_column)
    input_file.require_regular()
    watch = InputWatch(source)
    total = sum(1 for _ in input_file)  # a fault of the whole file shows now, not hours later
    if all(row.error for row in input_file):
        first = next((f": in row 1, {row.error}" for row in input_file), "")
        raise InputError(f"{source} holds no prompts{first}")
    settings = {"system": chat.system or None, "thinking": chat.thinking, "raw": raw or None, **_plain(fields)}
    settings |= {"quantize": properties.load.quantize, "max_context": options.max_context}
    settings |= {"max_image_tokens": options.max_image_tokens, "precision": properties.load.precision}
    if generation.seed == RANDOM_SEED:  # the same command must go on with its file
        settings["rng_seed"] = RANDOM_SEED
    settings["reasoning_effort"] = chat.reasoning_effort
    settings["chat_template"] = properties.chat_template
    if properties.load.kv_cache_type != "f16":  # files from before there was a choice must keep their hash
        settings["kv_cache_type"] = properties.load.kv_cache_type
    if properties.adapters:
        settings["adapters"] = [
            (one.digest.hex(), alpha) for one, alpha in properties.adapters.get_adapters_and_alphas()
        ]
    files = [find_model(model, properties.load, with_tower=properties.tower.required).files]
    if options.mmproj is not None:
        from relume.loading.vision import find_tower

        files.append(find_tower(options.mmproj, properties.load).files)
    weights = [
        path for each in files for role, path in each.items() if role.startswith("weights.") and isinstance(path, Path)
    ]

    def answerer(core: Core) -> Answerer:
        chat.check_template(core.tokenizer.chat_template)
        return Answerer(core, fields, chat, raw)

    with open_output(output, hash_files(weights), hash_settings(settings)) as out, ExitStack() as stack:
        stack.enter_context(watch.blamed_for_faults())
        out.resume(rows := iter(input_file))
        earlier, tokens, started = out.rows, 0, perf_counter()
        if earlier:
            note(f"{output} already holds {earlier} of {total} rows.")
        if earlier < total:
            if ray.replicas:
                from relume.server.cluster.launch import on_ray

                replicas = stack.enter_context(
                    on_ray(ray.ray_address, ray.replicas, model, properties, options.verbose)
                )
                from relume.cli.batch.distributed import answer_on_replicas

                report, template = replicas.try_one(
                    lambda core: (answerer(core).load_report, core.tokenizer.chat_template)
                )
                answers = answer_on_replicas(replicas, answerer, rows, concurrency)
            else:
                here = answerer(core := Core.load(model, properties))
                report, template = here.load_report, core.tokenizer.chat_template
                answers = here.answers(rows, concurrency)
            options.report(report)
            if not (template or raw):
                warn_of_no_template(model)
            started = perf_counter()
            for row, answer in _with_progress(answers, earlier, total):
                watch.check()
                out.write(row, answer)
                tokens += answer.generated_tokens
        out.finish()
        watch.check(thoroughly=True)
        if out.rows != total:  # it was read while it was being saved again
            raise watch.error()
    if out.errors == out.rows:
        raise InputError(f'no row could be answered; see "error" in {output}')
    failed = f', {out.errors} of them with an "error"' if out.errors else ""
    speed = f" | {tokens} tokens at {tokens / (perf_counter() - started):.1f} tokens/s" if tokens else ""
    note(f"{out.rows} rows in {output}{failed}{speed}", dim=not failed)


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
