"""Fits messages, in the forms that callers write them, to the forms that a chat template takes."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from relume.prompts.template_probes import knows_role, needs_arguments_as_text, needs_parts, reads_parts, shows_tools
from relume.prompts.tools_as_text import with_tools_as_text
from relume.text.chat_template import as_plain_data, check_message
from relume.types.chat_history import Message

Tools = list[dict[str, Any]]


def fit_to_template(
    messages: Sequence[Message], tools: Tools, template: str, tools_as_text: bool
) -> tuple[list[Message], Tools]:
    """New messages, and the tools that are left for the template to show."""
    fitted = [_fit_message(check_message(message), template) for message in messages]
    knows_tools = shows_tools(template) if tools else "tool" in template
    if tools_as_text or not knows_tools:
        fitted, tools = with_tools_as_text([_with_parsed_arguments(message) for message in fitted], tools), []
    elif any(message.get("tool_calls") for message in fitted) and not needs_arguments_as_text(template):
        fitted = [_with_parsed_arguments(message) for message in fitted]
    if needs_parts(template):
        fitted = [_with_parts(message) for message in fitted]
    return fitted, tools


def _fit_message(message: Message, template: str) -> Message:
    role, content = message["role"], message.get("content")
    if role == "developer" and not knows_role(template, role):
        role = "system"
    if _is_text_parts(content) and not (content and reads_parts(template, role)):
        content = "\n".join(part["text"] for part in message["content"])
    return message | {"role": role, "content": content}


def _is_text_parts(content: Any) -> bool:
    return isinstance(content, list | tuple) and all(
        isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    )


def _with_parsed_arguments(message: Message) -> Message:
    """APIs give a call's arguments as JSON text. What some model once wrote need not parse, and then stays text."""
    if not isinstance(message.get("tool_calls"), list | tuple):
        return message
    calls = as_plain_data(message["tool_calls"])
    for call in calls:
        match call:
            case {"function": {"arguments": str(text)} as function}:
                with suppress(ValueError, RecursionError):
                    function["arguments"] = as_plain_data(json.loads(text or "{}"))
    return message | {"tool_calls": calls}


def _with_parts(message: Message) -> Message:
    if isinstance(content := message["content"], str | None):
        return message | {"content": [{"type": "text", "text": content or ""}]}
    return message
