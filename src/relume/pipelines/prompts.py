"""From what a caller passes as input to token ids."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Number
from time import perf_counter
from typing import Any

from relume.text.tokenizer import Chat, Tokenizer
from relume.types.chat_history import ChatHistory
from relume.types.errors import InputError
from relume.types.settings import brief
from relume.types.tensor import token_rows

Input = str | ChatHistory | list[int]


@dataclass(slots=True)
class Prompt:
    """Token ids, and the seconds it took to make them: None for what was not done."""

    tokens: list[int]
    templating: float | None = None
    tokenization: float | None = None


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


def encode_chat(tokenizer: Tokenizer, chat: Chat, allow_control_tokens: bool) -> Prompt:
    started = perf_counter()
    text = tokenizer.render_for_encoding(chat, allow_control_tokens=allow_control_tokens)
    rendered = perf_counter()
    tokens = tokenizer.encode_rendered(text)
    return Prompt(tokens, rendered - started, perf_counter() - rendered)
