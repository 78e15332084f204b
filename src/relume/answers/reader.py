"""Splits an answer, as it arrives, into its thought, its text and its tool calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from relume.answers.formats.base import ThoughtFormat, ToolFormat
from relume.answers.tools import Schema, ToolCall


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Reader(Protocol):
    def read(self, text: str, final: bool) -> Parts:
        """What is newly known of the answer, after one more piece of it."""


class AnswerReader:
    """The parts do not depend on how the text is cut into pieces.

    A call is held back until it is whole, since one that turns out not to parse is text.
    Each state takes what it can from the held text, and returns whether another state should go on.
    """

    def __init__(
        self, tool_format: ToolFormat, tools: Mapping[str, Schema], thought_format: ThoughtFormat, thinking: bool
    ) -> None:
        """`thinking` is whether the prompt has opened a thought."""
        self._format, self._tools, self._thought_format = tool_format, tools, thought_format
        self._state: Callable[[Parts, bool], bool] = self._before_thought if thinking else self._beginning
        self._held = ""
        self._blanks = ""  # before a call: they are text only if it turns out to be

    def read(self, text: str, final: bool) -> Parts:
        self._held += text
        parts = Parts()
        while self._state(parts, final):
            pass
        return parts

    def _beginning(self, parts: Parts, final: bool) -> bool:
        text, opener = self._held.lstrip(), self._thought_format.opener
        if text.startswith(opener):
            self._held, self._state = text.removeprefix(opener), self._before_thought
        elif opener.startswith(text) and not final:
            return False
        else:
            self._state = self._before_text
        return True

    def _before_thought(self, parts: Parts, final: bool) -> bool:
        return self._skip(None, self._thought)

    def _thought(self, parts: Parts, final: bool) -> bool:
        text, found = self._take_until(self._thought_format.closer, final)
        parts.reasoning += text.rstrip()
        if found:
            self._held, self._state = self._held.removeprefix(self._thought_format.closer), self._after_thought
        return found

    def _after_thought(self, parts: Parts, final: bool) -> bool:
        return self._skip(None, self._before_text)

    def _before_text(self, parts: Parts, final: bool) -> bool:
        text = self._held.lstrip()
        if self._tools and self._format.bare and text.startswith("{"):
            self._blanks, self._held, self._state = self._held.removesuffix(text), text, self._call
        elif text or final:
            self._state = self._text
        return bool(text or final)

    def _text(self, parts: Parts, final: bool) -> bool:
        if not self._tools:
            parts.content, self._held = parts.content + self._held, ""
            return False
        text, found = self._take_until(self._format.opener, final)
        if found:
            text, self._blanks, self._state = text.rstrip(), text[len(text.rstrip()) :], self._call
        parts.content += text
        return found

    def _call(self, parts: Parts, final: bool) -> bool:
        if parsed := self._format.parse(self._held, self._tools, final):
            parts.calls += parsed[0]
            self._held, self._state = self._held[parsed[1] :], self._after_call
        elif final:
            parts.content += self._blanks + self._held[0]
            self._held, self._state = self._held[1:], self._text
        return bool(parsed or final)

    def _after_call(self, parts: Parts, final: bool) -> bool:
        return self._skip(" \t\r\n;", self._before_text)

    def _skip(self, characters: str | None, then: Callable[[Parts, bool], bool]) -> bool:
        self._held = self._held.lstrip(characters)
        if self._held:
            self._state = then
        return bool(self._held)

    def _take_until(self, marker: str, final: bool) -> tuple[str, bool]:
        text, found = text_before(marker, self._held, final)
        self._held = self._held[len(text) :]
        return text, found


def text_before(marker: str, held: str, final: bool) -> tuple[str, bool]:
    """The text before `marker`, and whether it has come. While it may yet come, the blanks before it wait too."""
    end = found = held.find(marker)
    if found < 0:
        starts = range(max(0, len(held) - len(marker)), len(held) + 1)
        end = len(held if final else held[: next(at for at in starts if marker.startswith(held[at:]))].rstrip())
    return held[:end], found >= 0
