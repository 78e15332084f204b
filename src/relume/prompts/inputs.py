"""From what a caller passes as input to token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from time import perf_counter
from typing import TYPE_CHECKING, Any

from relume.engine.pictures import Pictures
from relume.text.tokenizer import Tokenizer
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


Input = str | Illustrated | ChatHistory | list[int]


@dataclass(slots=True)
class Prompt:
    """Token ids, and the seconds it took to make them: None for what was not done."""

    tokens: list[int]
    templating: float | None = None
    tokenization: float | None = None
    pictures: Pictures | None = None
    tile_counts: list[int] = field(default_factory=list)  # of each picture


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


def encode_text(tokenizer: Tokenizer, text: str) -> Prompt:
    started = perf_counter()
    tokens = tokenizer.encode_ids(text)
    return Prompt(tokens, tokenization=perf_counter() - started)


def has_pictures(message: Message) -> bool:
    if isinstance(content := message.get("content"), list | tuple):
        return any(isinstance(part, Mapping) and part.get("type") in _MEDIA_PARTS for part in content)
    return isinstance(content, Illustrated)


def in_template_form(tokenizer: Tokenizer, chat: ChatHistory) -> ChatHistory:
    from relume.text.chat_template import needs_parts

    if not needs_parts(tokenizer.chat_template):
        return chat
    return chat.with_messages(
        each | {"content": [{"type": "text", "text": each["content"]}]}
        if isinstance(each.get("content"), str)
        else each
        for each in chat
    )


def encode_chat(tokenizer: Tokenizer, chat: ChatHistory, allow_control_tokens: bool) -> Prompt:
    started = perf_counter()
    text = tokenizer.render_for_encoding(in_template_form(tokenizer, chat), allow_control_tokens=allow_control_tokens)
    rendered = perf_counter()
    tokens = tokenizer.encode_rendered(text)
    return Prompt(tokens, rendered - started, perf_counter() - rendered)
