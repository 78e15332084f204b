"""`--csv`: the input's columns and the answers, for a spreadsheet. It is made anew from the output file each time."""

import codecs
import csv
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

from relume.cli.batch.cells import EXCEL_CELL, as_cell, fit_to_excel
from relume.cli.batch.header import column_name
from relume.cli.batch.reading import WORKBOOK_SUFFIXES, InputFile
from relume.cli.batch.records import OPENING, Record
from relume.cli.batch.summary import SomeRows
from relume.cli.terminal import note
from relume.types.settings import require

_EXCEL_ROWS, _EXCEL_COLUMNS = 2**20, 2**14
_BRANCHES = "allOf", "anyOf", "oneOf"


def check_sheet_path(path: Path, others: Mapping[str, Path]) -> None:
    """Before the run, which may take hours."""
    for role, other in others.items():
        is_same = path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other))
        require(not is_same, f"--csv {path} would overwrite {role}; give it another name")
    is_misnamed = path.suffix.lower() in (".jsonl", *WORKBOOK_SUFFIXES)  # it may be a batch's record, or a workbook
    require(not is_misnamed, f"--csv writes CSV, not {path.suffix}; end its name in .csv")
    require(not path.is_dir(), f"--csv {path} is a folder; name a file")
    if path.is_file():
        require(os.access(path, os.W_OK), f"--csv {path} is read-only; give it another name")
        with path.open("rb") as file:
            is_record = file.read(len(OPENING)) == OPENING  # from `-o x.csv`
        advice = "rename it to end in .jsonl, and give that as --output"
        require(not is_record, f"--csv {path} would overwrite a batch's answers; {advice}")
    if path.is_file() or not path.exists():
        folder = path.resolve().parent
        require(folder.is_dir(), f"--csv {path}: the folder {folder} does not exist")
        require(os.access(folder, os.W_OK), f"--csv {path}: the folder {folder} cannot be written to")


def write_sheet(file: BinaryIO, path: Path, source: InputFile, records: Iterable[Record], schema: str | None) -> None:
    columns, delimiter = source.columns()
    properties = schema_properties(json.loads(schema)) if schema else []
    titles = _titles(list(columns.values()), properties)
    # Excel splits at the semicolon where it also saves with one, and needs the byte-order mark to read UTF-8.
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ";" if delimiter == ";" else ","
    text = codecs.getwriter("utf-8-sig")(file, "backslashreplace")
    writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL)  # some programs split at all three
    rows: Iterator[list[Any]] = (
        [*map(row.cells.get, columns), *_answer_values(record, properties)]
        for row, record in zip(source, records, strict=False)  # the caller notices an input that has changed
    )
    shortened = SomeRows()
    for number, values in enumerate(chain([titles], rows)):
        cells = [as_cell(value, delimiter) for value in values]
        writer.writerow(fitted := list(map(fit_to_excel, cells)))
        if fitted != cells:
            shortened.add(number)
    if shortened.count:
        note(
            f"warning: in {shortened} of {path}, cells are cut to Excel's {EXCEL_CELL:,} characters; "
            "the input and the JSON Lines file hold them whole",
            dim=False,
        )
    if number >= _EXCEL_ROWS or len(titles) > _EXCEL_COLUMNS:
        note(f"warning: Excel shows only {_EXCEL_ROWS:,} rows and {_EXCEL_COLUMNS:,} columns of {path}", dim=False)


def schema_properties(schema: Any) -> list[str]:
    """The keys that an answer may have at its top, also through references and alternatives."""
    seen = set()

    def walk(part: Any) -> Iterator[str]:
        if not isinstance(part, dict) or id(part) in seen:
            return
        seen.add(id(part))
        yield from part.get("properties", ())
        for branch in (_referred(schema, part), *(each for key in _BRANCHES for each in part.get(key, ()))):
            yield from walk(branch)

    return list(dict.fromkeys(walk(schema)))


def _referred(schema: Any, part: dict[str, Any]) -> Any:
    _, is_local, pointer = part.get("$ref", "").partition("#/")
    for step in unquote(pointer).split("/"):
        schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, dict) else None
    return schema if is_local else None


def _titles(own: list[str], properties: list[str]) -> list[str]:
    """The input's columns keep their titles, and ours give way."""
    taken = set(map(column_name, own))

    def free(*titles: str) -> str:
        choices = chain(titles, (f"{titles[-1]}_{number}" for number in count(2)))
        title = next(choice for choice in choices if column_name(choice) not in taken)
        taken.add(column_name(title))
        return title

    answer, finish_reason, error = free("answer"), free("finish_reason"), free("error")
    return [*own, answer, *(free(name, f"answer.{name}") for name in properties), finish_reason, error]


def _answer_values(record: Record, properties: list[str]) -> list[Any]:
    text, finish_reason, error = record.get("text"), record.get("finish_reason"), record.get("error")
    value = None
    if properties and error is None:
        try:
            value = json.loads(text or "", strict=False)
        except (ValueError, RecursionError):
            error = "the answer is not whole JSON" if finish_reason == "stop" else None  # as after --stop
    return [text, *map((value if isinstance(value, dict) else {}).get, properties), finish_reason, error]
