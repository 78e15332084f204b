"""What a format must say of itself, for the reader and for grammars."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from relume.answers.scanner import NoCallError, Parsing, Scanner
from relume.answers.tools import Schema, ToolCall, ToolUse

Schemas = Mapping[str, Schema]  # the tools' parameters, by name

_NAME = re.compile(r"[\w.:/-]*")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Spelling(Protocol):
    def __call__(self, text: str) -> str:
        """A fixed text as a grammar must write it, with its markers as tokens where they are such."""

    def is_token(self, marker: str) -> bool:
        """Whether it is a token, which no text of a grammar can hold."""


@dataclass(frozen=True, kw_only=True)
class ThoughtFormat:
    signature: str  # a pattern that matches a part of a template of this format
    opener: str
    closer: str
    markers: tuple[str, ...]  # all its tags that may be single tokens
    # Where a thought and its answer are a message each: what begins the second, and the header of the answer.
    next_message: str = ""
    answer_header: str = ""
    answer_tags: tuple[str, str] | None = None  # around what is said after a thought


@dataclass(frozen=True, kw_only=True)
class ToolFormat(ABC):
    signature: str  # a pattern that matches a chat of this format with the tool `probe` and a call of it with x=1
    opener: str  # calls begin with it
    second_opener: str = ""  # or with this, where the model leaves out the first
    closer: str = ""
    markers: tuple[str, ...]  # all its tags that may be single tokens
    bare: bool = False  # whether an answer may begin with a call that has no opener, and so with "{"
    calls_in_thought: bool = False  # whether the model may go on to its calls without closing its thought

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.second_opener)))

    @abstractmethod
    def parse(self, scanner: Scanner, tools: Schemas) -> Parsing[list[ToolCall]]:
        """The calls from an opener to its closer. Raises NoCallError unless they are whole and name known tools."""

    @abstractmethod
    def rules(self, use: ToolUse, spell: Spelling) -> dict[str, str]:
        """Rules of a Lark grammar, by name. `calls` is all that follows the opener, and `late_calls` the second."""

    def close(self, scanner: Scanner) -> Parsing[None]:
        """The closer may be missing at the end of the answer, and before another call."""
        if self.closer:
            yield from scanner.blanks()
            if not ((yield from scanner.at_end()) or (yield from scanner.peek(*self.openers))):
                yield from scanner.expect(self.closer)


def read_name(scanner: Scanner, tools: Schemas) -> Parsing[str]:
    yield from scanner.blanks()
    return known_name((yield from scanner.run(_NAME)), tools)


def known_name(name: Any, tools: Schemas) -> str:
    """Models that have read OpenAI's prompts may put its namespace first."""
    if isinstance(name, str):
        for candidate in (name, name.removeprefix("functions.")):
            if candidate in tools:
                return candidate
    raise NoCallError


def make_call(name: str, arguments: Any) -> ToolCall:
    if not isinstance(arguments, dict):
        raise NoCallError
    try:
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise NoCallError from None
    # Half a character could not come back in the next turn's prompt.
    return ToolCall(name, _SURROGATE.sub("\ufffd", text))
