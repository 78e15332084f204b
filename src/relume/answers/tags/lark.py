"""Writes sequences, choices and repeats in Lark, with as few ends of terminals as can be.

llguidance reads the longest terminal that it can and never steps back, so `/[a-z]+/ "s"` would not end. Within one
terminal it is exact. All neighbours that a regex can describe are therefore joined into one.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from relume.answers.argument_rules import literal
from relume.sampling.structure import limits

_ANY = "/(?s:.*)/"


class Fixed(NamedTuple):
    text: str


class Free(NamedTuple):
    """Any text that holds none of the markers."""

    markers: tuple[str, ...]


class Terminal(NamedTuple):
    expression: str


class Rule(NamedTuple):
    """What no terminal can hold: JSON, a special token or a recursion."""

    expression: str


Piece = Fixed | Free | Terminal | Rule


class LarkWriter:
    """Everything gets a name, since llguidance takes only some 30 levels of parentheses."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[bool, str], str] = {}
        self._characters = 0

    def grammar(self, pieces: Sequence[Piece]) -> str:
        start = self.sequence(pieces).expression
        return "\n".join([f"start: {start}", *self._lines])

    def add_rules(self, rules: dict[str, str]) -> None:
        for name, body in rules.items():
            self._lines.append(f"{name}: {body}")
            self.count(len(self._lines[-1]))

    def count(self, characters: int) -> None:
        self._characters += characters
        if self._characters > limits.CHARACTERS:
            raise ValueError(f"they come to more than {limits.CHARACTERS:,} characters")

    def named(self, body: str, terminal: bool) -> Terminal | Rule:
        if (terminal, body) not in self._names:
            self._names[terminal, body] = name = f"{'P' if terminal else 'p'}{len(self._names)}"
            self.add_rules({name: body})
        return (Terminal if terminal else Rule)(self._names[terminal, body])

    def sequence(self, pieces: Sequence[Piece]) -> Terminal | Rule:
        joined: list[Terminal | Rule] = []
        for is_rule, run in groupby(pieces, lambda piece: isinstance(piece, Rule)):
            if is_rule:
                joined += [piece for piece in run if isinstance(piece, Rule)]
            else:
                joined.append(self.named(" ".join(self._terminals(list(run))), terminal=True))
        return self._combine(" ", joined or [Terminal('""')])

    def choice(self, options: Iterable[Sequence[Piece]]) -> Terminal | Rule:
        return self._combine(" | ", [self.sequence(option) for option in options])

    def repeat(self, pieces: Sequence[Piece], times: str) -> Terminal | Rule:
        """`times` is "?" or "*"."""
        once = self.sequence(pieces)
        return self.named(once.expression + times, isinstance(once, Terminal))

    def _combine(self, sign: str, items: list[Terminal | Rule]) -> Terminal | Rule:
        body = sign.join(item.expression for item in items)
        return self.named(body, all(isinstance(item, Terminal) for item in items))

    def _terminals(self, pieces: list[Piece]) -> Iterable[str]:
        written = 0  # characters of a fixed text that the free text before it has taken
        for piece, following in zip(pieces, [*pieces[1:], None], strict=True):
            if isinstance(piece, Fixed):
                yield literal(piece.text[written:])
                written = 0
            elif isinstance(piece, Free):
                after = following.text if isinstance(following, Fixed) else ""
                ending = min(filter(after.startswith, piece.markers), key=len, default="")
                yield self._free(piece.markers, ending)
                written = len(ending)
            else:
                yield piece.expression

    def _free(self, markers: tuple[str, ...], ending: str) -> str:
        """With an `ending`, it runs through that marker, and no other ends sooner: not even `]]` in `]]]`."""
        if not markers:
            return _ANY
        marker = self.named(" | ".join(map(literal, markers)), terminal=True).expression
        if ending:
            return self.named(f"({_ANY} {literal(ending)}) & ~({_ANY} {marker} /(?s:.+)/)", terminal=True).expression
        return self.named(f"{_ANY} & ~({_ANY} {marker} {_ANY})", terminal=True).expression
