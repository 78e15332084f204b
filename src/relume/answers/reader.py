"""Splits an answer, as it arrives, into its thought, its text and its tool calls."""

import re
from dataclasses import dataclass, field
from typing import Protocol

from relume.answers.formats.base import Schemas, ThoughtFormat, ToolFormat
from relume.answers.misplaced_calls import fenced_or_untagged, in_thought
from relume.answers.scanner import NoCallError, Parsing, Scanner
from relume.answers.tools import ToolCall

_BETWEEN_CALLS = re.compile(r"[\s;]*")


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Reader(Protocol):
    def read(self, text: str, final: bool, stopped: bool = False) -> Parts:
        """What is newly known of the answer, after one more piece of it.

        `stopped` is whether the model ended the answer itself. Only then are a call's open brackets closed for it.
        """


class Prose:
    """Text on its way out. Blanks at its end wait, since they are dropped before a call or the end of a thought."""

    def __init__(self) -> None:
        self._ready: list[str] = []
        self._blanks: list[str] = []
        self._has_words = self._is_interrupted = False

    def add(self, text: str) -> None:
        if words := text.rstrip():
            self.add_at_once(words)
        self._blanks.append(text[len(words) :])

    def add_at_once(self, text: str) -> None:
        if text:
            self._ready += ["\n"] * self._is_interrupted
            self._has_words, self._is_interrupted = True, False
        self._ready += [*self._blanks, text]
        self.drop_blanks()

    def interrupt(self) -> None:
        """By a call. Any words after it begin a line, so that they are not glued to those before."""
        self._is_interrupted = self._has_words
        self.drop_blanks()

    def drop_blanks(self) -> None:
        self._blanks = []

    def take(self) -> str:
        text, self._ready = "".join(self._ready), []
        return text


class AnswerReader:
    """The parts do not depend on how the text is cut into pieces, and the work is linear in its length.

    A call is held back until it is whole, since one that turns out not to parse is text.
    """

    def __init__(
        self, tool_format: ToolFormat, tools: Schemas, thought: ThoughtFormat, thinking: bool, enforced: bool = False
    ) -> None:
        """`thinking` is whether the prompt has opened a thought.

        If calls are `enforced`, a misplaced one is text, since the grammar took it for that and did not check it.
        """
        self._format, self._tools, self._thought_format = tool_format, tools, thought
        self._takes_misplaced = bool(tools) and not enforced
        self._scanner, self._reasoning, self._content = Scanner(), Prose(), Prose()
        self._calls: list[ToolCall] = []
        self._parser = self._answer(thinking)

    def read(self, text: str, final: bool, stopped: bool = False) -> Parts:
        self._scanner.feed(text, final, stopped)
        next(self._parser, None)
        calls, self._calls = self._calls, []
        return Parts(self._reasoning.take(), self._content.take(), calls)

    def _answer(self, thinking: bool) -> Parsing[None]:
        scanner, tags = self._scanner, self._thought_format.answer_tags
        self._content.add((yield from scanner.blanks()))
        if thinking or (yield from scanner.take(self._thought_format.opener)):
            self._content.drop_blanks()
            yield from scanner.blanks()
            yield from self._thought()
            yield from scanner.blanks()
            if tags and (yield from scanner.take(tags[0])):
                yield from scanner.blanks()
                yield from self._said(tags[1])
                self._content.drop_blanks()
        yield from self._said()
        self._content.add_at_once("")

    def _thought(self) -> Parsing[None]:
        scanner, closer = self._scanner, self._thought_format.closer
        openers = self._format.openers if self._takes_misplaced and self._format.calls_in_thought else ()
        while (yield from scanner.pass_on(self._reasoning.add, closer, *openers)) in openers:
            start = scanner.mark()
            if (yield from self._try(in_thought(scanner, self._format, self._tools, closer))):
                return
            if closer in (draft := scanner.taken(start)):
                scanner.put_back(start)
                openers = ()
            else:
                self._reasoning.add(draft)
        yield from scanner.take(closer)

    def _said(self, *closers: str) -> Parsing[None]:
        scanner, form = self._scanner, self._format
        if not self._tools:
            yield from scanner.pass_on(self._content.add if closers else self._content.add_at_once, *closers)
        else:
            start = scanner.mark()
            misplaced = self._takes_misplaced and not (yield from scanner.peek(*form.openers))
            if misplaced and not (yield from self._try(fenced_or_untagged(scanner, form, self._tools))):
                scanner.put_back(start)
            yield from self._bare_calls()
            while (yield from scanner.pass_on(self._content.add, *form.openers, *closers)) in form.openers:
                if (yield from self._calls_or_text()):
                    yield from self._bare_calls()
        yield from scanner.take(*closers)

    def _bare_calls(self) -> Parsing[None]:
        while self._format.bare and (yield from self._scanner.peek("{")):
            if not (yield from self._calls_or_text()):
                return

    def _calls_or_text(self) -> Parsing[bool]:
        """What was read of a broken call is not read again, which keeps a row of them linear."""
        start = self._scanner.mark()
        if found := (yield from self._try(self._format.parse(self._scanner, self._tools))):
            yield from self._scanner.run(_BETWEEN_CALLS)
        else:
            self._content.add(self._scanner.taken(start))
        return found

    def _try(self, parsing: Parsing[list[ToolCall]]) -> Parsing[bool]:
        try:
            calls = yield from parsing
        except NoCallError:
            return False
        self._calls += calls
        self._content.interrupt()
        return True
