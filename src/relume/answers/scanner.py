"""Lets a format be parsed from left to right, as if all its text were there, while that is still arriving.

A parser is a generator. It reads with `yield from scanner.take(...)` and the like, and pauses where it needs more text.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

_Result = TypeVar("_Result")
Parsing = Generator[None, None, _Result]

_BLANKS = re.compile(r"\s*")


class NoCallError(Exception):
    """The text is not a call, and so is content."""


class Scanner:
    """What it gives does not depend on how the text was cut. Its work is linear in what is taken and put back."""

    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._taken: list[str] = []
        self._final = self._stopped = False

    def feed(self, text: str, final: bool, stopped: bool = False) -> None:
        self._text, self._at = self.rest + text, 0
        self._final, self._stopped = final, stopped

    @property
    def rest(self) -> str:
        return self._text[self._at :]

    def mark(self) -> int:
        return len(self._taken)

    def put_back(self, mark: int) -> None:
        text = self.taken(mark)
        del self._taken[mark:]
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self.rest, 0

    def taken(self, start: int, end: int | None = None) -> str:
        """The text between two marks."""
        return "".join(self._taken[start:end])

    def peek(self, *options: str) -> Parsing[str]:
        """The first of the options that comes next, or ""."""
        for option in filter(None, options):
            while (ahead := self._text[self._at : self._at + len(option)]) != option:
                if self._final or not option.startswith(ahead):
                    break
                yield
            else:
                return option
        return ""

    def take(self, *options: str) -> Parsing[str]:
        return self._advance(len((yield from self.peek(*options))))

    def expect(self, *options: str) -> Parsing[str]:
        if not (found := (yield from self.take(*options))) and any(options):
            raise NoCallError
        return found

    def run(self, characters: re.Pattern[str]) -> Parsing[str]:
        """All that matches a pattern of the form `[...]*`."""
        start = self.mark()
        while True:
            if match := characters.match(self._text, self._at):
                self._advance(match.end() - self._at)
            if self._at < len(self._text) or self._final:
                return self.taken(start)
            yield

    def blanks(self) -> Parsing[str]:
        return (yield from self.run(_BLANKS))

    def character(self) -> Parsing[str]:
        if (yield from self.at_end()):
            raise NoCallError
        return self._advance(1)

    def until(self, *markers: str) -> Parsing[str]:
        """The text before the first of the markers, which must come, and is left to be taken."""
        pieces: list[str] = []
        if not (yield from self.pass_on(pieces.append, *markers)):
            raise NoCallError
        return "".join(pieces)

    def pass_on(self, receive: Callable[[str], None], *markers: str) -> Parsing[str]:
        """Hands over the text as it arrives, up to the first of the markers. Gives that, untaken, or "" at the end."""
        while True:
            end, found = self._first_marker(markers)
            receive(self._advance(end - self._at))
            if found or self._final:
                return found
            yield

    def at_end(self) -> Parsing[bool]:
        while self._at == len(self._text) and not self._final:
            yield
        return self._at == len(self._text)

    def has_stopped(self) -> Parsing[bool]:
        """Whether the model itself ended its answer here. Only then may closers be missing from the arguments."""
        return (yield from self.at_end()) and self._stopped

    def _advance(self, length: int) -> str:
        piece = self._text[self._at : self._at + length]
        self._taken.append(piece)
        self._at += length
        return piece

    def _first_marker(self, markers: Sequence[str]) -> tuple[int, str]:
        """Where it is, and which. Else where one may be beginning, or the end, and "". None lies within another."""
        end = len(self._text)
        if markers and (found := re.compile("|".join(map(re.escape, markers))).search(self._text, self._at)):
            return found.start(), found[0]
        if markers and not self._final:
            for at in range(max(self._at, end - max(map(len, markers)) + 1), end):
                if any(marker.startswith(self._text[at:]) for marker in markers):
                    return at, ""
        return end, ""


def scanner_of(text: str) -> Scanner:
    scanner = Scanner()
    scanner.feed(text, final=True, stopped=True)
    return scanner


def finished(parsing: Parsing[_Result]) -> _Result:
    """The result of a parser that has all its text."""
    try:
        next(parsing)
    except StopIteration as done:
        result: _Result = done.value
        return result
    raise AssertionError("a parser waits though its text is final")
