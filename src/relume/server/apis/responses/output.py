"""An answer's parts as output items, and as the events by which a client builds the same items."""

import secrets
from typing import Any, NamedTuple

from relume.answers.reader import Parts
from relume.server.apis.responses.tools import Toolbox

Json = dict[str, Any]


class _TextKind(NamedTuple):
    id_prefix: str
    item: Json
    part: Json
    in_events: Json  # what its text's events must have besides


_THOUGHT = _TextKind("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {})
_MESSAGE = _TextKind(
    "msg",
    {"type": "message", "role": "assistant"},
    {"type": "output_text", "annotations": [], "logprobs": []},
    {"logprobs": []},
)
# By an item's type: its id's prefix, the field with what the model wrote, and the name of that field's events.
_CALLS = {
    "function_call": ("fc", "arguments", "function_call_arguments"),
    "custom_tool_call": ("ctc", "input", "custom_tool_call_input"),
}


def new_id(prefix: str) -> str:
    """Whoever knows an id can read what is stored under it, so it cannot be guessed."""
    return f"{prefix}_{secrets.token_hex(24)}"


class Output:
    """One item is open at a time, and it ends when another begins."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.items: list[Json] = []  # those that have ended
        self._toolbox = toolbox
        self._events: list[Json] = []
        self._open: _TextKind | None = None
        self._id, self._pieces = "", list[str]()  # of the open item

    @property
    def thoughts(self) -> list[str]:
        return [item["content"][0]["text"] for item in self.items if item["type"] == "reasoning"]

    def add(self, parts: Parts) -> None:
        for kind, text in ((_THOUGHT, parts.reasoning), (_MESSAGE, parts.content)):
            if text:
                self._begin_text(kind)
                self._pieces.append(text)
                self._tell_of_part(f"{kind.part['type']}.delta", delta=text, **kind.in_events)
        for call in parts.calls:
            self._end_text("completed")
            self._add_call(self._toolbox.item_of(call))

    def end(self, status: str) -> None:
        """An answer that says nothing gets an empty message, unless it was cut short in its thought."""
        cut_in_thought = self._open is _THOUGHT and status != "completed"
        if not cut_in_thought and all(item["type"] == "reasoning" for item in self.items):
            self._begin_text(_MESSAGE)
        self._end_text(status)

    def take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def _begin_text(self, kind: _TextKind) -> None:
        if self._open is not kind:
            self._end_text("completed")
            self._open, self._id, self._pieces = kind, new_id(kind.id_prefix), []
            self._tell("output_item.added", item=kind.item | {"id": self._id, "status": "in_progress", "content": []})
            self._tell_of_part("content_part.added", part=kind.part | {"text": ""})

    def _end_text(self, status: str) -> None:
        if kind := self._open:
            self._open, part = None, kind.part | {"text": "".join(self._pieces)}
            self._tell_of_part(f"{part['type']}.done", text=part["text"], **kind.in_events)
            self._tell_of_part("content_part.done", part=part)
            self._end_item(kind.item | {"id": self._id, "status": status, "content": [part]})

    def _add_call(self, item: Json) -> None:
        """It comes whole, since a call that turns out not to parse is text."""
        prefix, field, events = _CALLS[item["type"]]
        item["id"] = new_id(prefix)
        self._tell("output_item.added", item=item | {field: "", "status": "in_progress"})
        self._tell(f"{events}.delta", item_id=item["id"], delta=item[field])
        self._tell(f"{events}.done", item_id=item["id"], name=item["name"], **{field: item[field]})
        self._end_item(item | {"status": "completed"})

    def _end_item(self, item: Json) -> None:
        self._tell("output_item.done", item=item)
        self.items.append(item)

    def _tell_of_part(self, event: str, /, **fields: Any) -> None:
        self._tell(event, item_id=self._id, content_index=0, **fields)

    def _tell(self, event: str, /, **fields: Any) -> None:
        self._events.append({"type": f"response.{event}", "output_index": len(self.items), **fields})
