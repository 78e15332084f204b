"""From items to a chat's messages. An answer is several items, and one message."""

from collections.abc import Iterable
from typing import Any

from relume.server.apis.responses.items import (
    Content,
    CustomCallItem,
    FunctionCallItem,
    Item,
    MessageItem,
    PicturePart,
    ReasoningItem,
    ResultItem,
)
from relume.server.apis.responses.tools import past_call
from relume.server.errors import ApiError
from relume.server.fields import read_data_url
from relume.types.chat_history import Message
from relume.types.settings import brief


def read_messages(items: Iterable[tuple[str, Item]], ignored: list[str]) -> list[Message]:
    """Each item comes with its place in the request, for errors to name."""
    chat = _Chat()
    for place, item in items:
        match item:
            case MessageItem():
                chat.add_message(item, place)
            case ReasoningItem():
                chat.add_thought(item)
            case FunctionCallItem() | CustomCallItem():
                chat.add_call(item)
            case ResultItem():
                chat.add_result(item, place)
    ignored += ["input[].content[].detail"] * chat.asks_for_detail
    return chat.messages


class _Chat:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.asks_for_detail = False  # whether a picture wants another size than the server's one
        self._called: dict[str, str] = {}  # the functions' names, by the ids of their calls

    def add_message(self, item: MessageItem, place: str) -> None:
        content = self._read(item.content, f"{place}.content")
        if not isinstance(content, str) and item.role != "user":
            raise ApiError(f"{place} has a picture, which only a user's message or a tool may give", param=place)
        if isinstance(content, str) and item.role == "assistant":
            _extend(self._answer(), "content", content)
        else:
            self.messages.append({"role": item.role, "content": content})

    def add_thought(self, item: ReasoningItem) -> None:
        if thought := "\n".join(part.text for part in item.content or item.summary):
            _extend(self._answer(), "reasoning_content", thought)

    def add_call(self, item: FunctionCallItem | CustomCallItem) -> None:
        self._answer(for_call=True).setdefault("tool_calls", []).append(call := past_call(item))
        self._called[item.call_id] = call["function"]["name"]

    def add_result(self, item: ResultItem, place: str) -> None:
        if (name := self._called.get(item.call_id)) is None:
            message = f"{place} answers the call {brief(item.call_id)}, which does not come before it"
            raise ApiError(f"{message}; send the call too, or previous_response_id", param=f"{place}.call_id")
        content = self._read(item.output, f"{place}.output")
        self.messages.append({"role": "tool", "tool_call_id": item.call_id, "name": name, "content": content})

    def _answer(self, for_call: bool = False) -> Message:
        """The one under way. Its text ends it, unless it has calls: nothing may part those from their results."""
        last = self.messages[-1] if self.messages else {}
        if not (last.get("role") == "assistant" and (for_call or "tool_calls" in last or not last["content"])):
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]

    def _read(self, content: Content, place: str) -> str | list[dict[str, Any]]:
        """Parts only if there is a picture. Others are paragraphs, which a template would run together."""
        if isinstance(content, str):
            return content
        parts: list[dict[str, Any]] = []
        for index, part in enumerate(content):
            if isinstance(part, PicturePart):
                self.asks_for_detail |= part.detail in ("low", "original")
                parts.append({"type": "image", "image": read_data_url(part.image_url, f"{place}[{index}].image_url")})
            else:
                parts.append({"type": "text", "text": part.text})
        return parts if any("image" in part for part in parts) else "\n".join(part["text"] for part in parts)


def _extend(message: Message, key: str, text: str) -> None:
    message[key] = "\n".join(filter(None, (message.get(key), text)))
