"""Reads an answer of gpt-oss, which is a row of messages, each with a header that names its channel."""

from relume.answers.formats.base import Schemas
from relume.answers.formats.harmony import HARMONY, HARMONY_CALLS, RECIPIENT
from relume.answers.reader import Parts, Prose, Reader
from relume.answers.scanner import NoCallError, Parsing, Scanner, finished
from relume.answers.tools import ToolCall

_HEADER_STARTS, _HEADER_END = ("<|channel|>", "<|start|>", " to="), "<|message|>"


class ChannelReader:
    """The channel `analysis` is the thought. The others are what was said, which goes on to `reader`.

    A message to a tool that is no call of one of `tools` is said too. It keeps its header, which alone names the tool.
    """

    def __init__(self, reader: Reader, tools: Schemas, thinking: bool = False) -> None:
        self._reader, self._tools = reader, tools
        self._scanner, self._reasoning, self._content = Scanner(), Prose(), Prose()
        self._calls: list[ToolCall] = []
        self._begun: set[Prose] = set()
        self._parser = self._messages(thinking)

    def read(self, text: str, final: bool, stopped: bool = False) -> Parts:
        self._scanner.feed(text, final, stopped)
        next(self._parser, None)
        parts = self._reader.read(self._content.take(), final, stopped)
        calls, self._calls = self._calls, []
        return Parts(self._reasoning.take() + parts.reasoning, parts.content, parts.calls + calls)

    def _messages(self, thinking: bool) -> Parsing[None]:
        scanner = self._scanner
        if thinking:
            yield from self._body(self._reasoning)
        while not (yield from scanner.at_end()):
            header = ""
            if (yield from scanner.peek(*_HEADER_STARTS)):
                try:
                    header = (yield from scanner.until(_HEADER_END)) + (yield from scanner.take(_HEADER_END))
                except NoCallError:  # the answer was cut off before the message began
                    return
            if RECIPIENT.search(header) and "<|channel|>final" not in header:
                yield from self._to_tool(header)
            else:
                yield from self._body(self._reasoning if "<|channel|>analysis" in header else self._content)

    def _body(self, prose: Prose) -> Parsing[None]:
        self._begin(prose)
        yield from self._scanner.pass_on(prose.add_at_once, HARMONY.closer)
        yield from self._scanner.take(HARMONY.closer)

    def _to_tool(self, header: str) -> Parsing[None]:
        pieces, alone = [header], Scanner()
        yield from self._scanner.pass_on(pieces.append, HARMONY.closer)
        stopped = bool((yield from self._scanner.take(HARMONY.closer))) or (yield from self._scanner.has_stopped())
        alone.feed(message := "".join(pieces), final=True, stopped=stopped)
        try:
            self._calls += finished(HARMONY_CALLS.parse(alone, self._tools))
        except NoCallError:
            self._begin(self._content)
            self._content.add_at_once(message)

    def _begin(self, prose: Prose) -> None:
        if prose in self._begun:
            prose.add_at_once("\n\n")
        self._begun.add(prose)
