"""What a format must say of itself, for the reader and for grammars."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from relume.answers.tools import Schema, ToolCall, ToolUse

Spell = Callable[[str], str]  # writes a fixed text as a grammar must, with its markers as tokens where they are such


@dataclass(frozen=True, kw_only=True)
class ThoughtFormat:
    signature: str  # a pattern that matches a part of a template of this format
    opener: str
    closer: str
    markers: tuple[str, ...]  # all its tags that may be single tokens
    # Where a thought and its answer are a message each: what begins the second, and the header of the answer.
    next_message: str = ""
    answer_header: str = ""


@dataclass(frozen=True, kw_only=True)
class ToolFormat(ABC):
    signature: str  # a pattern that matches how a template of this format writes a past call of `probe` with x=1
    opener: str  # calls begin with it
    closer: str = ""  # follows the JSON of each call
    markers: tuple[str, ...]  # all its tags that may be single tokens
    bare: bool = False  # whether an answer may begin with a call that has no opener, and so with "{"

    @abstractmethod
    def parse(self, text: str, tools: Mapping[str, Schema], final: bool) -> tuple[list[ToolCall], int] | None:
        """The calls at the start of `text`, and where they end. None unless they are whole and name known tools."""

    @abstractmethod
    def rules(self, use: ToolUse, spell: Spell) -> dict[str, str]:
        """Rules of a Lark grammar, by name. The rule `calls` is all that follows the first opener."""
