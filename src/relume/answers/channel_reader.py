"""Reads an answer of gpt-oss, which is a row of messages, each with a header that names its channel."""

from relume.answers.reader import Parts, Reader, text_before

_HEADER_STARTS, _HEADER_END, _MESSAGE_END = ("<|channel|>", "<|start|>"), "<|message|>", "<|end|>"


class ChannelReader:
    """The channel `analysis` is the thought. The others are what was said, which goes on to `reader`.

    A message to a tool keeps its header, since that alone names the tool.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader, self._held = reader, ""
        self._in_header, self._in_thought = True, False
        self._written: set[bool] = set()  # the values of `_in_thought` that earlier messages had

    def read(self, text: str, final: bool) -> Parts:
        self._held += text
        found = Parts()
        while (self._header if self._in_header else self._body)(found, final):
            self._in_header = not self._in_header
        parts = self._reader.read(found.content, final)
        parts.reasoning = found.reasoning + parts.reasoning
        return parts

    def _header(self, parts: Parts, final: bool) -> bool:
        header, whole, body = self._held.partition(_HEADER_END)
        if not self._held.startswith(_HEADER_STARTS):
            if not self._held or (not final and any(start.startswith(self._held) for start in _HEADER_STARTS)):
                return False
            self._in_thought = False
        elif not whole:
            return False
        elif " to=" in header:
            self._in_thought = False
        else:
            self._in_thought, self._held = "<|channel|>analysis" in header, body
        self._add(parts, "\n\n" if self._in_thought in self._written else "")
        self._written.add(self._in_thought)
        return True

    def _body(self, parts: Parts, final: bool) -> bool:
        text, ended = text_before(_MESSAGE_END, self._held, final)
        self._held = self._held[len(text) + (len(_MESSAGE_END) if ended else 0) :]
        self._add(parts, text)
        return ended

    def _add(self, parts: Parts, text: str) -> None:
        if self._in_thought:
            parts.reasoning += text
        else:
            parts.content += text
