"""Some templates list tools but write no past calls. The model should still see those as it wrote them.

Their tags are control tokens, which a message cannot hold. So a number stands in for each until the chat is rendered.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

from relume.prompts.contents import as_json, joined
from relume.prompts.message_forms import function_of
from relume.types.chat_history import Message

Functions = Sequence[dict[str, Any]]

# Digits pass unchanged through a template's filters, and no one can guess these.
_STAND_INS = {
    tag: f"{int.from_bytes(os.urandom(12)):029}"
    for tag in ("<|tool_call|>", "<|tool_call_start|>", "<|tool_call_end|>")
}


def with_calls_written(messages: list[Message], template: str) -> list[Message]:
    write = next((write for sign, write in _WRITERS.items() if sign in template), None)
    if write is None or "tool_calls" in template:
        return messages
    return [_with_calls(message, write) if "tool_calls" in message else message for message in messages]


def with_call_tags(rendered: str) -> str:
    for tag, stand_in in _STAND_INS.items():
        rendered = rendered.replace(stand_in, tag)
    return rendered


def _with_calls(message: Message, write: Callable[[Functions], str]) -> Message:
    plain = dict(message)
    calls = write([function_of(call) for call in plain.pop("tool_calls")])
    return plain | {"content": joined([plain["content"], calls])}


def _as_granite(functions: Functions) -> str:
    calls = [{"name": each.get("name"), "arguments": each["arguments"]} for each in functions]
    return _STAND_INS["<|tool_call|>"] + as_json(calls)


def _as_lfm(functions: Functions) -> str:
    calls = ", ".join(f"{each.get('name')}({_python_arguments(each['arguments'])})" for each in functions)
    return f"{_STAND_INS['<|tool_call_start|>']}[{calls}]{_STAND_INS['<|tool_call_end|>']}"


def _python_arguments(arguments: Any) -> str:
    if not isinstance(arguments, dict):  # such as broken JSON
        return str(arguments)
    return ", ".join(
        f"{key}={as_json(each) if isinstance(each, str) else repr(each)}" for key, each in arguments.items()
    )


_WRITERS = {"<|tool_call|>": _as_granite, "List of tools: ": _as_lfm}  # by what the template says
