"""The events of a stream, in which content blocks begin, grow and end one after another."""

import json
from typing import Any

from relume.server.apis.anthropic.thinking import signature_of
from relume.server.transport import server_sent_event

Block = dict[str, Any]


def event(kind: str, **fields: Any) -> bytes:
    return server_sent_event({"type": kind, **fields}, kind)


PING = event("ping")


class BlockStream:
    def __init__(self, hides_thoughts: bool) -> None:
        self._hides_thoughts = hides_thoughts
        self._index, self._open_type = -1, ""
        self._hidden: list[str] = []  # of the open thought

    def add(self, piece: Block) -> bytes:
        """A piece of a text or a thought goes on with the open block of its type. A call is whole."""
        match piece["type"]:
            case "text":
                return self._open({"type": "text", "text": ""}) + self._delta("text_delta", text=piece["text"])
            case "thinking":
                opening = self._open({"type": "thinking", "thinking": "", "signature": ""})
                if self._hides_thoughts:
                    self._hidden.append(piece["thinking"])
                    return opening
                return opening + self._delta("thinking_delta", thinking=piece["thinking"])
            case _:
                opening, arguments = self._open(piece | {"input": {}}), json.dumps(piece["input"])
                return opening + self._delta("input_json_delta", partial_json=arguments) + self.close()

    def close(self) -> bytes:
        """Ends the open block, if there is one."""
        kind, hidden, self._open_type, self._hidden = self._open_type, "".join(self._hidden), "", []
        signed = self._delta("signature_delta", signature=signature_of(hidden)) if kind == "thinking" else b""
        return signed + event("content_block_stop", index=self._index) if kind else b""

    def _open(self, empty: Block) -> bytes:
        if empty["type"] == self._open_type:
            return b""
        closing = self.close()
        self._index, self._open_type = self._index + 1, empty["type"]
        return closing + event("content_block_start", index=self._index, content_block=empty)

    def _delta(self, kind: str, **fields: str) -> bytes:
        return event("content_block_delta", index=self._index, delta={"type": kind, **fields})
