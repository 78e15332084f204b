"""Puts one message, however its caller wrote it, in the form that a template reads."""

import json
from contextlib import suppress
from typing import Any

from relume.prompts.contents import as_json, is_text_parts, joined, text_of_parts, text_part
from relume.prompts.template_probes import (
    mentions,
    needs_arguments_as_text,
    needs_parts,
    reads_parts,
    tells_developer_from_system,
)
from relume.text.chat_template import as_plain_data, check_message
from relume.types.chat_history import Message
from relume.types.errors import InputError
from relume.types.settings import brief

_OTHER_NAMES = {"developer": "system", "function": "tool"}


def in_common_form(given: object, template: str, tools_as_text: bool) -> Message:
    """With `content`, a usual role, plain text parts, and `tool_calls` only if it has some."""
    message = dict(check_message(given))
    role, content = message["role"], message.setdefault("content")
    if role == "function" or (role == "developer" and not tells_developer_from_system(template)):
        message["role"] = _OTHER_NAMES[role]
    if isinstance(content, list | tuple):
        parts = [_common_part(part) for part in content]
        if message["role"] != "tool":
            parts = [_checked_part(part, template) for part in parts]
        message["content"] = parts
        if role == "assistant":
            message = _with_thought_parts_apart(message, template)
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise InputError(f"a message's tool_calls must be a list, not {brief(calls)}")
        parse = tools_as_text or not needs_arguments_as_text(template)
        message["tool_calls"] = [_common_call(call, parse) for call in as_plain_data(calls)]
    return message


def in_form_of(template: str, message: Message) -> Message:
    """From the common form."""
    message = message | {"content": _content_for(template, message["role"], message.get("content"))}
    if "tool_calls" in message and needs_arguments_as_text(template):
        message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
    return message


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The part of a call that has its name and arguments. Some callers write those in the call itself."""
    inner = call.get("function")
    return inner if isinstance(inner, dict) else call


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    function = function_of(call)
    return call | changes if function is call else call | {"function": function | changes}


def _common_part(part: Any) -> Any:
    match part:
        case {"type": "input_text" | "output_text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
    return part


def _checked_part(part: Any, template: str) -> Any:
    """Templates pass over a part that they do not know, or print it as Python would."""
    match part:
        case str():
            return text_part(part)
        case {"type": "text", "text": str()} | {"type": "image" | "thinking"}:
            return part
        case {"type": str(kind)} if kind != "text" and mentions(template, kind):
            return part
    raise InputError(f"the chat template cannot show the part {brief(part)}; write {{'type': 'text', 'text': ...}}")


def _with_thought_parts_apart(message: Message, template: str) -> Message:
    thoughts = [part.get("thinking") for part in message["content"] if part["type"] == "thinking"]
    if not thoughts or reads_parts(template, "assistant", "thinking"):
        return message
    said = [part for part in message["content"] if part["type"] != "thinking"]
    return message | {"content": said, "reasoning_content": message.get("reasoning_content") or joined(thoughts, "\n")}


def _common_call(call: Any, parse: bool) -> dict[str, Any]:
    """APIs give a call's arguments as JSON text. What some model once wrote need not parse, and then stays text."""
    if not isinstance(call, dict):
        raise InputError(f"a tool call must be a dict, not {brief(call)}")
    arguments = function_of(call).get("arguments")
    if arguments is None or arguments == "":
        arguments = {}
    elif parse and isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(arguments), dict):
                arguments = as_plain_data(parsed)
    return with_function(call, arguments=arguments)


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = function_of(call)["arguments"]
    return call if isinstance(arguments, str) else with_function(call, arguments=as_json(arguments))


def _content_for(template: str, role: str, content: Any) -> Any:
    if is_text_parts(content):
        text = text_of_parts(content)
        if content and reads_parts(template, role):
            return content if reads_parts(template, role, several=True) else [text_part(text)]
        content = text
    if isinstance(content, str | None) and needs_parts(template):
        return [text_part(content or "")]
    return content
