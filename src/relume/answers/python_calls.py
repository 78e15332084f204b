"""Reads `[NAME(KEY=VALUE, ...), ...]` where no list of tools says which names and keys to expect."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from relume.answers.literals import read_value
from relume.answers.scanner import NoCallError, Parsing, Scanner

_NAME = re.compile(r"[\w.-]*")
_Item = TypeVar("_Item")


def read_python_calls(scanner: Scanner) -> Parsing[list[dict[str, Any]]]:
    return (yield from _between(scanner, "[", _call, "]"))


def _call(scanner: Scanner) -> Parsing[dict[str, Any]]:
    name = yield from _name(scanner)
    return {"name": name, "arguments": dict((yield from _between(scanner, "(", _argument, ")")))}


def _argument(scanner: Scanner) -> Parsing[tuple[str, Any]]:
    key = yield from _name(scanner)
    yield from scanner.blanks()
    yield from scanner.expect("=")
    return key, (yield from read_value(scanner))


def _name(scanner: Scanner) -> Parsing[str]:
    if not (name := (yield from scanner.run(_NAME))):
        raise NoCallError
    return name


def _between(
    scanner: Scanner, opener: str, read: Callable[[Scanner], Parsing[_Item]], closer: str
) -> Parsing[list[_Item]]:
    """Items with commas between them, and perhaps after the last."""
    items: list[_Item] = []
    yield from scanner.expect(opener)
    while True:
        yield from scanner.blanks()
        if (yield from scanner.take(closer)):
            return items
        items.append((yield from read(scanner)))
        yield from scanner.blanks()
        if (yield from scanner.expect(",", closer)) == closer:
            return items
