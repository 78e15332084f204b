"""Reads an answer of gpt-oss, which is a row of messages, each with a header that names its channel."""

from collections.abc import Callable

from relume.answers.reader import Parts, Reader, chunks, joined, text_before

_HEADER_STARTS, _HEADER_END, _MESSAGE_END = ("<|channel|>", "<|start|>"), "<|message|>", "<|end|>"


class ChannelReader:
    """The channel `analysis` is the thought. The others are what was said, which goes on to `reader`.

    A message to a tool keeps its header, since that alone names the tool.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader, self._held = reader, ""
        self._state: Callable[[Parts, bool], bool] = self._before_message  # as in `AnswerReader`
        self._header_so_far: list[str] = []
        self._in_thought = False
        self._written: set[bool] = set()  # the values of `_in_thought` that earlier messages had

    def read(self, text: str, final: bool) -> Parts:
        pieces = chunks(text)
        found = joined([self._read(piece, final and count == len(pieces)) for count, piece in enumerate(pieces, 1)])
        parts = self._reader.read(found.content, final)
        parts.reasoning = found.reasoning + parts.reasoning
        return parts

    def _read(self, piece: str, final: bool) -> Parts:
        self._held += piece
        parts = Parts()
        while self._state(parts, final):
            pass
        return parts

    def _before_message(self, parts: Parts, final: bool) -> bool:
        if self._held.startswith(_HEADER_STARTS):
            self._state = self._header
        elif not self._held or (not final and any(start.startswith(self._held) for start in _HEADER_STARTS)):
            return False
        else:
            self._begin_body(parts, in_thought=False)
        return True

    def _header(self, parts: Parts, final: bool) -> bool:
        text, whole = self._take_through(_HEADER_END, final)
        self._header_so_far.append(text)
        if whole:
            header, self._header_so_far = "".join(self._header_so_far), []
            to_tool = " to=" in header
            self._begin_body(parts, in_thought="<|channel|>analysis" in header and not to_tool)
            self._add(parts, header + _HEADER_END if to_tool else "")
        return whole

    def _begin_body(self, parts: Parts, in_thought: bool) -> None:
        self._in_thought, self._state = in_thought, self._body
        self._add(parts, "\n\n" if in_thought in self._written else "")
        self._written.add(in_thought)

    def _body(self, parts: Parts, final: bool) -> bool:
        text, ended = self._take_through(_MESSAGE_END, final)
        self._add(parts, text)
        if ended:
            self._state = self._before_message
        return ended

    def _take_through(self, marker: str, final: bool) -> tuple[str, bool]:
        text, found = text_before(marker, self._held, final)
        self._held = self._held[len(text) + (len(marker) if found else 0) :]
        return text, found

    def _add(self, parts: Parts, text: str) -> None:
        if self._in_thought:
            parts.reasoning += text
        else:
            parts.content += text
