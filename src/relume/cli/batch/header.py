"""Finds the header of a CSV file, and with it the delimiter."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

_TITLE_LINES = 20  # spreadsheets put them before the header
_HEADER_LINES = 100  # its cells may hold line breaks
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # in a file of one column, commas and semicolons are text


def column_name(title: str) -> str:
    """The form in which two names are compared."""
    return title.strip().replace("\n", " ").casefold()


class Header(NamedTuple):
    titles: list[str]  # as the file spells them
    delimiter: str
    last_line: int

    @property
    def names(self) -> list[str]:
        return [column_name(title) for title in self.titles]

    def cells(self, line: str) -> list[str]:
        """Of a line by itself, whatever its quotes are like."""
        return next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True))


def find_header(lines: Iterable[str], wanted: Sequence[str]) -> Header | None:
    """The first line that names most of the wanted columns. None if no line names any."""
    start, names = list(islice(lines, _TITLE_LINES + _HEADER_LINES)), set(map(column_name, wanted))
    best, most = None, 0
    for index in range(min(len(start), _TITLE_LINES + 1)):
        for header in sorted(_readings(start, index), key=lambda header: -len(header.titles)):
            if (found := len(names.intersection(header.names))) > most:
                best, most = header, found
        if most == len(names):
            break
    return best


def _readings(lines: list[str], index: int) -> Iterator[Header]:
    for delimiter in _NO_DELIMITER + _DELIMITERS:
        reader = csv.reader(lines[index:], delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            yield Header(next(reader), delimiter, index + reader.line_num)
        except csv.Error:
            header = Header([], delimiter, index + 1)
            yield header._replace(titles=header.cells(lines[index]))
