"""A conversation, with the tools and extra variables that its template may use."""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any

from relume.types.errors import InputError
from relume.types.settings import brief

Message = dict[str, Any]
SYSTEM_ROLES = ("system", "developer")


def _own(kind: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{kind} must be a dict, not {brief(value)}")
    parts = content if isinstance(content := value.get("content"), list | tuple) else ()
    pictures = [part.get("image") for part in parts if isinstance(part, Mapping)]
    return deepcopy(dict(value), {id(picture): picture for picture in pictures})


class ChatHistory:
    """Holds copies: changing a dict that went in or came out does not change the history. Pictures are shared."""

    def __init__(self, messages: Iterable[Mapping[str, Any]] = ()) -> None:
        self._tools: list[dict[str, Any]] = []
        self._extra_context: dict[str, Any] = {}
        self.set_messages(messages)

    def append(self, message: Mapping[str, Any]) -> None:
        self._messages.append(_own("a message", message))

    def pop(self) -> Message:
        if not self._messages:
            raise InputError("cannot pop a message from an empty chat history")
        return self._messages.pop()

    def clear(self) -> None:
        self._messages.clear()

    def get_messages(self) -> list[Message]:
        return [_own("a message", message) for message in self._messages]

    def set_messages(self, messages: Iterable[Mapping[str, Any]]) -> None:
        self._messages = [_own("a message", message) for message in messages]

    def with_messages(self, messages: Iterable[Mapping[str, Any]]) -> "ChatHistory":
        """Another history with the same tools and extra context."""
        other = ChatHistory(messages)
        other._tools, other._extra_context = self._tools, self._extra_context
        return other

    def get_tools(self) -> list[dict[str, Any]]:
        return deepcopy(self._tools)

    def set_tools(self, tools: Iterable[Mapping[str, Any]]) -> None:
        self._tools = [_own("a tool", tool) for tool in tools]

    def get_extra_context(self) -> dict[str, Any]:
        return deepcopy(self._extra_context)

    def set_extra_context(self, extra_context: Mapping[str, Any]) -> None:
        self._extra_context = _own("the extra context", extra_context)

    def __len__(self) -> int:
        return len(self._messages)

    def __iter__(self) -> Iterator[Message]:
        return iter(self.get_messages())

    def __repr__(self) -> str:
        return f"ChatHistory({self._messages!r})"
