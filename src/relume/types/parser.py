"""The base of the parsers of whole answers, which a `GenerationConfig` holds."""

from collections.abc import Iterable
from typing import Any, TypeVar

from relume.types.settings import brief, require

_Kind = TypeVar("_Kind")


class Parser:
    """Subclass it to turn an answer into the fields of a message."""

    def parse(self, message: dict[str, Any]) -> None:
        """Edit `message` in place. Its `content` is the answer, or what the parsers before this one left of it."""
        raise NotImplementedError(f"{type(self).__name__} must define parse(message)")


def parsers_of(kind: type[_Kind], value: Any) -> tuple[_Kind, ...]:
    require(isinstance(value, Iterable), f"parsers must be a list, not {brief(value)}")
    parsers = tuple(value)
    for each in parsers:
        require(
            isinstance(each, kind),
            f"parsers must hold instances of {kind.__name__}, not {brief(each)}; "
            "a GenerationConfig takes a Parser, and a TextParserStreamer an IncrementalParser",
        )
    return parsers
