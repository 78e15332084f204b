"""Reads a batch's prompts from text lines, JSON Lines or a CSV column, one row at a time."""

import csv
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from relume.cli.batch.cells import as_text
from relume.cli.batch.header import Header, column_name, find_header
from relume.cli.batch.prompt_template import DOUBLE_BRACES, PromptTemplate
from relume.types.errors import InputError

MAX_LINE = 2**24  # characters, also of a CSV cell
NO_PICTURES = "--image-column '' leaves pictures out"
WORKBOOK_SUFFIXES = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"
_WORKBOOK_OPENINGS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"  # a ZIP archive, and the container of .xls


class Format(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"
    CSV = "csv"


_SUFFIXES = {
    ".jsonl": Format.JSONL,
    ".ndjson": Format.JSONL,
    ".json": Format.JSONL,
    ".csv": Format.CSV,
    ".tsv": Format.CSV,
}


@dataclass(frozen=True)
class InputRow:
    number: int  # from 1; headers and blank rows do not count
    id: str | int
    prompt: str | list[dict[str, Any]] | None
    error: str | None = None  # why there is no prompt
    images: tuple[str, ...] = ()  # paths, as the file has them...
    folder: Path = field(default=Path(), compare=False)  # ...which start from here
    cells: Mapping[Any, Any] = field(default_factory=dict, compare=False)  # by the keys of `InputFile.columns`
    filling: Mapping[str, str] = field(default_factory=dict, compare=False)  # what the template was filled with

    @property
    def image_paths(self) -> list[str]:
        """An address stays as it is, to be refused as one."""
        expanded = map(os.path.expanduser, self.images)  # Path.expanduser can raise
        return [each if "://" in each else str(self.folder / each) for each in expanded]


class _Found(NamedTuple):
    id: Any  # if the row has one
    prompt: Any = None
    error: str | None = None
    images: tuple[str, ...] = ()
    filling: Mapping[str, str] = {}


_Rows = Iterator[tuple[_Found, Mapping[Any, Any]]]  # each with its cells


@dataclass(frozen=True)
class InputFile:
    """Can be iterated again and again. A bad row carries its error; a fault of the whole file raises."""

    path: Path
    format: Format | None = None  # by the suffix
    column: str | None = None  # "prompt"
    id_column: str | None = None  # "id" if there is one
    encoding: str = "utf-8-sig"
    image_column: str | None = None  # "image" if there is one; "" for none
    template: PromptTemplate | None = None  # in place of `column`

    @property
    def chosen_format(self) -> Format:
        return self.format or _SUFFIXES.get(self.path.suffix.lower(), Format.TEXT)

    def require_regular(self) -> None:
        """A workbook is refused too. Some programs export text as ".xls", which --format lets in."""
        is_named_so = self.path.suffix.lower() in WORKBOOK_SUFFIXES
        if self.path.is_file():
            with self.path.open("rb") as file:
                is_workbook = file.read(4) in _WORKBOOK_OPENINGS or (is_named_so and self.format is None)
        elif not (is_workbook := is_named_so and self.path.is_dir()):  # Numbers can save a folder
            raise InputError(f"{self.path} {'is not a regular file' if self.path.exists() else 'does not exist'}")
        if is_workbook:
            kind = "a workbook" if is_named_so else "a workbook or an archive, whatever its name says"
            raise InputError(f"{self.path} is {kind}; open it, save the sheet as CSV, and give that file")

    def __iter__(self) -> Iterator[InputRow]:
        self.require_regular()
        kind = self.chosen_format
        read = {Format.TEXT: self._text_rows, Format.JSONL: self._json_rows, Format.CSV: self._csv_rows}[kind]
        folder = self.path.absolute().parent
        for number, ((row_id, prompt, error, images, filling), cells) in enumerate(read(), 1):
            yield InputRow(number, number if row_id is None else row_id, prompt, error, images, folder, cells, filling)

    def columns(self) -> tuple[dict[Any, str], str | None]:
        """The title for each key of the rows' `cells`, and a CSV file's delimiter."""
        if self.chosen_format is Format.CSV:
            header = self._header()
            return dict(enumerate(header.titles)), header.delimiter  # by place, since titles may be empty or the same
        return {key: key for row in self for key in row.cells}, None

    @property
    def _prompt_columns(self) -> list[str]:
        return self.template.names if self.template else [self.column or "prompt"]

    def _prompt_from(self, row_id: Any, cells: Mapping[str, str]) -> _Found:
        """`cells` are those of the prompt's columns."""
        if not any(cells.values()):
            verb = "cell is" if len(cells) == 1 else "cells are"
            return _Found(row_id, error=f"the {' and '.join(map(repr, cells))} {verb} empty")
        if self.template:
            return _Found(row_id, self.template.fill(cells), filling=cells)
        return _Found(row_id, next(iter(cells.values())))

    @property
    def _image_key(self) -> str | None:
        return "image" if self.image_column is None else self.image_column or None

    def _lines(self) -> Iterator[str]:
        advice = f"{self.path} is not {self.encoding.removesuffix('-sig')} text; save it as UTF-8 or pass --encoding"
        try:
            with self.path.open(encoding=self.encoding) as file:
                if file.read(1) != "\ufeff":  # "utf-8" and "utf-16-le" leave the byte-order mark in
                    file.seek(0)
                for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                    if "\0" in line:
                        raise InputError(
                            f"{self.path} has a NUL character in line {number}; "
                            "remove it or, if the file is UTF-16, pass --encoding utf-16-le"
                        )
                    if len(line) > MAX_LINE:
                        raise InputError(f"{self.path} has a line of over {MAX_LINE:,} characters; shorten it")
                    yield line
        except UnicodeError:
            raise InputError(advice) from None
        except LookupError:
            raise InputError(f"unknown text encoding {self.encoding!r}; try utf-16 or cp1252") from None

    def _text_rows(self) -> _Rows:
        if self.column or self.id_column or self.image_column or self.template:
            raise InputError(f"{self.path} is read as text lines, which have no columns; pass --format csv or jsonl")
        return ((_Found(None, line), {"prompt": line}) for line in map(str.strip, self._lines()) if line)

    def _json_rows(self) -> _Rows:
        lines = (line for line in map(str.strip, self._lines()) if line)
        for index, line in enumerate(lines):
            if index == 0 and (line == "{" or line.startswith("[")):
                raise InputError(f"{self.path} is one JSON document; give one object a line, as `jq -c '.[]'` does")
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                value, found = line, _Found(None, error=f"not valid JSON: {getattr(error, 'msg', error)}")
            else:
                found = _Found(None, value) if isinstance(value, str) and not self.template else self._json_row(value)
            yield found, value if isinstance(value, dict) else {self._prompt_columns[0]: value}

    def _json_row(self, value: Any) -> _Found:
        if not isinstance(value, dict):
            return _Found(None, error=f"expected a JSON object{'' if self.template else ' or a string'}")
        row_id = value.get(self.id_column or "id")
        if (row_id is not None or self.id_column) and type(row_id) not in (str, int):
            return _Found(None, error=f'"{self.id_column or "id"}" must be a string or a whole number')
        if (found := self._json_prompt(row_id, value)).error:
            return found
        if self.image_column and self.image_column not in value:
            return _Found(row_id, error=f"the row has no {json.dumps(self.image_column)}; make it null for no picture")
        images = (
            [] if (given := value.get(self._image_key)) in (None, "") else [given] if isinstance(given, str) else given
        )
        if not isinstance(images, list) or not all(isinstance(image, str) for image in images):
            problem = f"{json.dumps(self._image_key)} must be a picture's path or a list of paths"
            return _Found(row_id, error=f"{problem} ({NO_PICTURES})")
        return found._replace(images=tuple(images))

    def _json_prompt(self, row_id: Any, value: dict[str, Any]) -> _Found:
        if self.template:
            if missing := [name for name in self.template.names if name not in value]:
                return _Found(row_id, error=f"the row has no {missing[0]!r}, which --template names")
            return self._prompt_from(row_id, {name: as_text(value[name]) for name in self.template.names})
        keys = [self.column] if self.column else ["prompt", "messages"]
        prompts = [value[key] for key in keys if value.get(key) is not None]
        if len(prompts) != 1:
            problem = 'both "prompt" and "messages"' if prompts else f"no {' or '.join(map(json.dumps, keys))}"
            return _Found(row_id, error=f"the row has {problem}; name the key to read with --column")
        if not isinstance(prompts[0], str | list):
            return _Found(row_id, error="the prompt must be a string or a list of messages")
        return _Found(row_id, prompts[0])

    def _header(self) -> Header:
        csv.field_size_limit(MAX_LINE)
        advice = f"check the names in --template, and {DOUBLE_BRACES}" if self.template else "name one with --column"
        if (header := find_header(self._lines(), self._prompt_columns)) is None:
            first = next((line.strip() for line in self._lines() if line.strip()), "")
            raise InputError(
                f"{self.path} has no column {self._prompt_columns[0]!r} (it begins {first[:200]!r}); {advice}"
            )
        for given in filter(None, (*self._prompt_columns, self.id_column, self.image_column)):
            if column_name(given) not in header.names:
                problem = f"{self.path} has no column {given!r}; its columns are {', '.join(header.titles)}"
                raise InputError(f"{problem}; {advice}" if given in self._prompt_columns else problem)
        for used in filter(None, (*self._prompt_columns, self.id_column or "id", self._image_key)):
            if header.names.count(name := column_name(used)) > 1:
                raise InputError(f"{self.path} has several columns named {name!r}; rename all but one")
        return header

    def _csv_rows(self) -> _Rows:
        header = self._header()
        names, last = header.names, len(header.titles) - 1
        for cells, error in self._csv_cells(header):
            if error:
                found = _Found(None, error=error)
            elif any(stripped := [cell.strip() for cell in cells]):
                found = self._csv_row(dict(zip(names, stripped, strict=False)))
                if any(stripped[len(names) :]):
                    error = f"more cells than columns; quote the cells that hold {header.delimiter!r}"
                    found = _Found(found.id, error=error)
            else:
                continue
            if error:  # cells beyond the last column are kept in it
                cells[last:] = [header.delimiter.join(cells[last:])] if len(cells) > last else []
            yield found, dict(enumerate(cells))

    def _csv_cells(self, header: Header) -> Iterator[tuple[list[str], str | None]]:
        latest = ""
        lines = (latest := line for line in islice(self._lines(), header.last_line, None))
        reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
        while True:
            line = header.last_line + reader.line_num + 1
            try:
                yield next(reader), None
            except StopIteration:
                return
            except csv.Error:
                if header.last_line + reader.line_num > line:  # no telling where the following rows begin
                    raise InputError(f"{self.path}: the quote opened in line {line} is not closed; fix it") from None
                yield header.cells(latest), "a quote is out of place; double the quotes inside a quoted cell"

    def _csv_row(self, row: Mapping[str, str]) -> _Found:
        cells = {name: row.get(column_name(name), "") for name in self._prompt_columns}
        if (found := self._prompt_from(row.get(column_name(self.id_column or "id")), cells)).error:
            return found
        images = row.get(column_name(self._image_key), "").splitlines() if self._image_key else []
        return found._replace(images=tuple(filter(None, map(str.strip, images))))
