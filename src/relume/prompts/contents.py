"""A message's content, which may be nothing, a text, a list of parts or, from a tool, other data."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from relume.text.chat_template import as_plain_data
from relume.types.chat_history import Message


def is_parts(content: Any) -> bool:
    return isinstance(content, list | tuple) and all(isinstance(part, Mapping) and "type" in part for part in content)


def is_text_part(part: Mapping[str, Any]) -> bool:
    return part["type"] == "text" and isinstance(part.get("text"), str)


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def is_text_parts(content: Any) -> bool:
    return is_parts(content) and all(map(is_text_part, content))


def text_of_parts(parts: Iterable[Mapping[str, Any]]) -> str:
    return "\n".join(part["text"] for part in parts)


def is_data(message: Message) -> bool:
    """Whether it is a tool's result that is neither a text nor a list of texts and pictures."""
    content = message["content"]
    if message["role"] != "tool" or isinstance(content, str) or is_empty(content):
        return False
    return not (is_parts(content) and all(is_text_part(part) or part["type"] == "image" for part in content))


def is_empty(content: Any) -> bool:
    return content is None or (isinstance(content, str | list | tuple) and not content)


def joined(contents: Iterable[Any], gap: str = "") -> str | list[Any]:
    """Those that are not empty, as one text, or as a list of parts if any has other parts than text."""
    parts: list[Any] = []
    has_parts = False
    for content in contents:
        if is_empty(content):
            continue
        if parts and gap:
            parts.append(text_part(gap))
        if is_text_parts(content):
            parts.append(text_part(text_of_parts(content)))
        elif is_parts(content):
            parts += content
            has_parts = True
        else:
            parts.append(text_part(content if isinstance(content, str) else as_json(content)))
    return parts if has_parts else "".join(part["text"] for part in parts)


def as_json(value: Any) -> str:
    return json.dumps(as_plain_data(value), ensure_ascii=False)
