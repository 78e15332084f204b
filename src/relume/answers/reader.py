"""Splits an answer, as it arrives, into its thought, its text and its tool calls."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from relume.answers.call_end import CallEnd
from relume.answers.formats.base import ThoughtFormat, ToolFormat
from relume.answers.tools import Schema, ToolCall

_CHUNK = 64  # characters


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Reader(Protocol):
    def read(self, text: str, final: bool) -> Parts:
        """What is newly known of the answer, after one more piece of it."""


class AnswerReader:
    """The parts do not depend on how the text is cut into pieces, and the work is linear in its length.

    A call is held back until it is whole, since one that turns out not to parse is text.
    Each state takes what it can from the held text, and returns whether another state should go on.
    The held text stays short: what may wait for long, which is blanks and a call, waits in lists.
    """

    def __init__(
        self, tool_format: ToolFormat, tools: Mapping[str, Schema], thought_format: ThoughtFormat, thinking: bool
    ) -> None:
        """`thinking` is whether the prompt has opened a thought."""
        self._format, self._tools, self._thought_format = tool_format, tools, thought_format
        self._state: Callable[[Parts, bool], bool] = self._before_thought if thinking else self._beginning
        self._blanks: list[str] = []  # they are dropped if a call or the end of a thought follows
        self._call_so_far: list[str] = []
        self._call_end = CallEnd(tool_format, has_opener=True)
        self._held = ""
        self._unread: deque[str] = deque()

    def read(self, text: str, final: bool) -> Parts:
        self._unread.extend(chunks(text))
        found = []
        while self._unread:
            self._held += self._unread.popleft()
            found.append(Parts())
            while self._state(found[-1], final and not self._unread):
                pass
        return joined(found)

    def _beginning(self, parts: Parts, final: bool) -> bool:
        text, opener = self._set_blanks_aside(), self._thought_format.opener
        if text.startswith(opener):
            self._blanks, self._held, self._state = [], text.removeprefix(opener), self._before_thought
        elif opener.startswith(text) and not final:
            return False
        else:
            self._state = self._before_text
        return True

    def _before_thought(self, parts: Parts, final: bool) -> bool:
        return self._skip(None, self._thought)

    def _thought(self, parts: Parts, final: bool) -> bool:
        text, found = self._take_until(self._thought_format.closer, final)
        parts.reasoning += text
        if found:
            self._held = self._held.removeprefix(self._thought_format.closer)
            self._blanks, self._state = [], self._after_thought
        return found

    def _after_thought(self, parts: Parts, final: bool) -> bool:
        return self._skip(None, self._before_text)

    def _before_text(self, parts: Parts, final: bool) -> bool:
        text = self._set_blanks_aside()
        if self._tools and self._format.bare and text.startswith("{"):
            self._call_end, self._state = CallEnd(self._format, has_opener=False), self._call
        elif text or final:
            self._state = self._text
        return bool(text or final)

    def _text(self, parts: Parts, final: bool) -> bool:
        if not self._tools:
            parts.content, self._held = parts.content + self._take_blanks() + self._held, ""
            return False
        text, found = self._take_until(self._format.opener, final)
        parts.content += text
        if found:
            self._call_end, self._state = CallEnd(self._format, has_opener=True), self._call
        elif final:
            parts.content += self._take_blanks()
        return found

    def _call(self, parts: Parts, final: bool) -> bool:
        piece, self._held = self._held, ""
        self._call_so_far.append(piece)
        if not (self._call_end.reached(piece) or final):
            return False
        text, blanks, self._call_so_far = "".join(self._call_so_far), self._take_blanks(), []
        if parsed := self._format.parse(text, self._tools, final):
            parts.calls += parsed[0]
            used, self._state = parsed[1], self._after_call
        else:  # it is text, in which another call may begin
            parts.content += blanks + text[0]
            used, self._state = 1, self._text
        self._unread.extendleft(reversed(chunks(text[used:])))
        return False

    def _after_call(self, parts: Parts, final: bool) -> bool:
        return self._skip(" \t\r\n;", self._before_text)

    def _skip(self, characters: str | None, then: Callable[[Parts, bool], bool]) -> bool:
        self._held = self._held.lstrip(characters)
        if self._held:
            self._state = then
        return bool(self._held)

    def _take_until(self, marker: str, final: bool) -> tuple[str, bool]:
        """The text before `marker`, less the blanks at its end, and whether the marker has come."""
        text, found = text_before(marker, self._held, final)
        self._held, words = self._held[len(text) :], text.rstrip()
        taken = self._take_blanks() + words if words else ""
        self._blanks.append(text[len(words) :])
        return taken, found

    def _set_blanks_aside(self) -> str:
        """Those at the start of the held text. Gives the rest."""
        rest = self._held.lstrip()
        self._blanks.append(self._held.removesuffix(rest))
        self._held = rest
        return rest

    def _take_blanks(self) -> str:
        blanks, self._blanks = "".join(self._blanks), []
        return blanks


def text_before(marker: str, held: str, final: bool) -> tuple[str, bool]:
    """The text before `marker`, or before what may be its beginning, and whether it has come."""
    end = found = held.find(marker)
    if found < 0:
        starts = range(max(0, len(held) - len(marker)), len(held) + 1)
        end = len(held) if final else next(at for at in starts if marker.startswith(held[at:]))
    return held[:end], found >= 0


def chunks(text: str) -> list[str]:
    """At least one. A reader copies what it holds at every marker, so it takes a long text bit by bit."""
    return [text[start : start + _CHUNK] for start in range(0, len(text) or 1, _CHUNK)]


def joined(found: Sequence[Parts]) -> Parts:
    reasoning, content = "".join(each.reasoning for each in found), "".join(each.content for each in found)
    return Parts(reasoning, content, [call for each in found for call in each.calls])
