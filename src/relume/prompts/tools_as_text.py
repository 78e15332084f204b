"""For a template that knows no tools: they are explained, called and answered in plain messages, as Hermes does."""

import json
from collections.abc import Sequence
from typing import Any

from relume.text.chat_template import as_plain_data
from relume.types.chat_history import Message
from relume.types.errors import InputError
from relume.types.settings import brief

_GUIDE = """You can call these functions:
{functions}

To call one, answer in this form. Its result will follow in <tool_response> tags.
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    plain: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            plain.append(_with_calls_as_text(message))
            continue
        response = _joined("<tool_response>\n", message["content"], "\n</tool_response>")
        if plain and plain[-1]["role"] == "user":  # some templates insist that roles alternate
            plain[-1]["content"] = _joined(plain[-1]["content"], "\n", response)
        else:
            plain.append({"role": "user", "content": response})
    if tools and plain:  # not in a new system message: some templates refuse one, and others would lose their own
        guide = _GUIDE.format(functions="\n".join(map(_function_as_json, tools)))
        plain[0]["content"] = _joined(f"{guide}\n\n", plain[0]["content"])
    return plain


def _with_calls_as_text(message: Message) -> Message:
    plain = dict(message)
    calls = plain.pop("tool_calls", None) or ()
    if not isinstance(calls, list | tuple):
        raise InputError(f"a message's tool_calls must be a list, not {brief(calls)}")
    for call in calls:
        gap = "\n" if plain["content"] else ""
        plain["content"] = _joined(plain["content"], f"{gap}<tool_call>\n{_function_as_json(call)}\n</tool_call>")
    return plain


def _function_as_json(tool_or_call: Any) -> str:
    value = as_plain_data(tool_or_call)
    return _as_json(value.get("function", value) if isinstance(value, dict) else value)


def _joined(*contents: Any) -> str | list[Any]:
    """A text, or a list of parts if any of the contents is one. A tool's result may be other data."""
    parts: list[Any] = []
    for content in contents:
        if _is_parts(content):
            parts += content
        elif content not in (None, ""):
            parts.append({"type": "text", "text": content if isinstance(content, str) else _as_json(content)})
    return parts if any(map(_is_parts, contents)) else "".join(part["text"] for part in parts)


def _is_parts(content: Any) -> bool:
    return isinstance(content, list | tuple) and all(isinstance(part, dict) and "type" in part for part in content)


def _as_json(value: Any) -> str:
    return json.dumps(as_plain_data(value), ensure_ascii=False)
