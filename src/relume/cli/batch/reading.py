"""Reads a batch's prompts from text lines, JSON Lines or a CSV column, one row at a time."""

import csv
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from relume.types.errors import InputError

MAX_LINE = 2**24  # characters, also of a CSV cell
NO_PICTURES = "--image-column '' leaves pictures out"
_LINES_BEFORE_HEADER = 20  # spreadsheets put titles there
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # in a file of one column, commas and semicolons are text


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


def _fields(line: str, delimiter: str) -> list[str]:
    return [name.strip().casefold() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


@dataclass(frozen=True)
class InputFile:
    """Can be iterated again and again. A bad row carries its error; a fault of the whole file raises."""

    path: Path
    format: Format | None = None  # by the suffix
    column: str | None = None  # "prompt"
    id_column: str | None = None  # "id" if there is one
    encoding: str = "utf-8-sig"
    image_column: str | None = None  # "image" if there is one; "" for none

    @property
    def chosen_format(self) -> Format:
        return self.format or _SUFFIXES.get(self.path.suffix.lower(), Format.TEXT)

    def require_regular(self) -> None:
        if not self.path.is_file():
            raise InputError(f"{self.path} {'is not a regular file' if self.path.exists() else 'does not exist'}")

    def __iter__(self) -> Iterator[InputRow]:
        self.require_regular()
        kind = self.chosen_format
        read = {Format.TEXT: self._text_rows, Format.JSONL: self._json_rows, Format.CSV: self._csv_rows}[kind]
        folder = self.path.absolute().parent
        for number, (row_id, prompt, error, images) in enumerate(read(), 1):
            yield InputRow(number, number if row_id is None else row_id, prompt, error, images, folder)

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

    def _text_rows(self) -> Iterator[_Found]:
        if self.column or self.id_column or self.image_column:
            raise InputError(f"{self.path} is read as text lines, which have no columns; pass --format csv or jsonl")
        return (_Found(None, line.strip()) for line in self._lines() if line.strip())

    def _json_rows(self) -> Iterator[_Found]:
        lines = (line for line in map(str.strip, self._lines()) if line)
        for index, line in enumerate(lines):
            if index == 0 and (line == "{" or line.startswith("[")):
                raise InputError(f"{self.path} is one JSON document; give one object a line, as `jq -c '.[]'` does")
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                yield _Found(None, error=f"not valid JSON: {getattr(error, 'msg', error)}")
            else:
                yield _Found(None, value) if isinstance(value, str) else self._json_row(value)

    def _json_row(self, value: Any) -> _Found:
        if not isinstance(value, dict):
            return _Found(None, error="expected a JSON object or a string")
        row_id = value.get(self.id_column or "id")
        if (row_id is not None or self.id_column) and type(row_id) not in (str, int):
            return _Found(None, error=f'"{self.id_column or "id"}" must be a string or a whole number')
        keys = [self.column] if self.column else ["prompt", "messages"]
        prompts = [value[key] for key in keys if value.get(key) is not None]
        if len(prompts) != 1:
            problem = 'both "prompt" and "messages"' if prompts else f"no {' or '.join(map(json.dumps, keys))}"
            return _Found(row_id, error=f"the row has {problem}; name the key to read with --column")
        if not isinstance(prompts[0], str | list):
            return _Found(row_id, error="the prompt must be a string or a list of messages")
        if self.image_column and self.image_column not in value:
            return _Found(row_id, error=f"the row has no {json.dumps(self.image_column)}; make it null for no picture")
        images = (
            [] if (given := value.get(self._image_key)) in (None, "") else [given] if isinstance(given, str) else given
        )
        if not isinstance(images, list) or not all(isinstance(image, str) for image in images):
            problem = f"{json.dumps(self._image_key)} must be a picture's path or a list of paths"
            return _Found(row_id, error=f"{problem} ({NO_PICTURES})")
        return _Found(row_id, prompts[0], images=tuple(images))

    def _find_header(self, column: str) -> tuple[int, str, list[str]]:
        """The first line that names the column: its number, the delimiter under which it does, and its names."""
        lines = list(islice(self._lines(), _LINES_BEFORE_HEADER + 1))
        for number, line in enumerate(lines, 1):
            readings = [(delimiter, _fields(line, delimiter)) for delimiter in _NO_DELIMITER + _DELIMITERS]
            if readings := [reading for reading in readings if column in reading[1]]:
                return number, *max(readings, key=lambda reading: len(reading[1]))
        first = next((line.strip() for line in lines if line.strip()), "")
        raise InputError(f"{self.path} has no column {column!r} (it begins {first[:80]!r}); name one with --column")

    def _csv_rows(self) -> Iterator[_Found]:
        csv.field_size_limit(MAX_LINE)
        column, id_column = (self.column or "prompt").strip().casefold(), (self.id_column or "id").strip().casefold()
        skipped, delimiter, names = self._find_header(column)
        image_column = self._image_key and self._image_key.strip().casefold()
        for name in (column, id_column, image_column):
            if name and names.count(name) > 1:
                raise InputError(f"{self.path} has several columns named {name!r}; rename all but one")
        for given, name in ((self.id_column, id_column), (self.image_column, image_column)):
            if given and name not in names:
                raise InputError(f"{self.path} has no column {given!r}; its columns are {', '.join(names)}")
        reader = csv.reader(
            islice(self._lines(), skipped, None), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        while True:
            line = skipped + reader.line_num + 1
            try:
                cells = [cell.strip() for cell in next(reader)]
            except StopIteration:
                return
            except csv.Error:
                if skipped + reader.line_num > line:  # no telling where the following rows begin
                    raise InputError(f"{self.path}: the quote opened in line {line} is not closed; fix it") from None
                yield _Found(None, error="a quote is out of place; double the quotes inside a quoted cell")
                continue
            row = dict(zip(names, cells, strict=False))
            if any(cells[len(names) :]):
                yield _Found(
                    row.get(id_column), error=f"more cells than columns; quote the cells that hold {delimiter!r}"
                )
            elif row.get(column):
                images = row.get(image_column, "").splitlines() if image_column else []
                yield _Found(row.get(id_column), row[column], images=tuple(filter(None, map(str.strip, images))))
            elif any(cells):
                yield _Found(row.get(id_column), error=f"the {column!r} cell is empty")
