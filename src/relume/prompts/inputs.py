"""The forms in which a caller may give an input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import TYPE_CHECKING, Any

from relume.types.chat_history import ChatHistory, Message
from relume.types.errors import InputError
from relume.types.settings import brief
from relume.types.tensor import token_rows

if TYPE_CHECKING:
    from relume.prompts.picture import Picture

_MEDIA_PARTS = ("image", "image_url", "video", "audio")


@dataclass(frozen=True, slots=True)
class Illustrated:
    """A text, or a message's content, with pictures in it."""

    parts: "Sequence[str | Picture]"
    tagged: bool = False  # tags chose the pictures' places, so the chat template must not
    given: int = 0  # how many pictures were passed beside it, used or not

    @property
    def pictures(self) -> "list[Picture]":
        return [part for part in self.parts if not isinstance(part, str)]


Input = str | Illustrated | ChatHistory | list[int]


def _is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def split_inputs(inputs: Any) -> list[Input]:
    """One item a prompt, from a text, a chat, token ids, or a list of any of these."""
    if isinstance(inputs, str | ChatHistory):
        return [inputs]
    if _is_chat(inputs):
        return [ChatHistory(inputs)]
    if inputs is None or isinstance(inputs, Mapping | bytes):
        raise InputError(f"a prompt must be a text, a list of messages or token ids, not {brief(inputs)}")
    if not isinstance(inputs, list | tuple) or (inputs and isinstance(inputs[0], Number)):
        return [*token_rows(inputs)]
    items = [item for each in inputs for item in split_inputs(each) or [[]]]
    if len({isinstance(item, list) for item in items}) > 1:
        raise InputError("the prompts mix token ids with texts or chats; give one kind in a call")
    return items


def has_pictures(message: Message) -> bool:
    if isinstance(content := message.get("content"), list | tuple):
        return any(isinstance(part, Mapping) and part.get("type") in _MEDIA_PARTS for part in content)
    return isinstance(content, Illustrated)
