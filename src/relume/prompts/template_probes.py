"""What a chat template can do, found by trying it on small chats."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from relume.text.chat_template import render_chat
from relume.text.sandbox.meter import TemplateStoppedError
from relume.types.chat_history import SYSTEM_ROLES, Message
from relume.types.errors import InputError

_PROBE = "Does this come through?"
_PARTS = [{"type": "text", "text": _PROBE}]
_QUESTION = {"role": "user", "content": "Go."}
_FUNCTION = "probed_function"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "Any."}}, "required": ["x"]}
SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": _FUNCTION, "description": "Does it.", "parameters": _PARAMETERS},
}
_CALL_ID = "abcdefghi"

_remembered = lru_cache(maxsize=64)


@_remembered
def shows_pictures(template: str, tag: str, role: str) -> bool:
    """Whether the template writes this tag for an image part."""
    return tag in try_rendering(template, _chat_with(role, [{"type": "image"}, *_PARTS]))


@_remembered
def reads_parts(template: str, role: str, kind: str = "text", several: bool = False) -> bool:
    """Whether a list of parts of this kind comes out as its text. Most templates fail, drop it or print it as a list.

    Ministral's also reads the kind "thinking".
    """
    parts = [{"type": kind, kind: text} for text in ["First."] * several + [_PROBE]]
    text = try_rendering(template, _chat_with(role, parts))
    return _PROBE in text and not re.search(rf"""{kind}['"]: ?['"]{re.escape(_PROBE)}""", text)


@_remembered
def tells_developer_from_system(template: str) -> bool:
    """Gemma 4's takes a first one for the system, but would write a later one under a name that the model never saw."""
    if not mentions(template, "developer"):
        return False
    return len({try_rendering(template, _chat_with(role, _PROBE)) for role in SYSTEM_ROLES}) > 1


@_remembered
def needs_parts(template: str) -> bool:
    """Whether the template, like LLaVA's, loses a message's text unless it is in a list of parts."""
    if "image" not in template:  # spares text models the trial
        return False
    return _PROBE not in try_rendering(template, _chat_with("user", _PROBE)) and reads_parts(template, "user")


@_remembered
def shows_tools(template: str) -> bool:
    """Whether the template tells the model of the tools. One that fails the trial may want them in its own form."""
    text = try_rendering(template, [_QUESTION], tools=[SAMPLE_TOOL])
    return _FUNCTION in text if text else "tools" in template


@_remembered
def needs_arguments_as_text(template: str) -> bool:
    """Whether the template, like DeepSeek's, fails on a past call whose arguments are an object."""
    as_object, as_text = (try_rendering(template, [_QUESTION, calling(each)]) for each in ({"x": "y"}, '{"x": "y"}'))
    return bool(as_text) and not as_object


@_remembered
def thinks_only_if_asked(template: str) -> bool:
    """Whether `enable_thinking` is off unless it is set, as in Gemma 4's."""
    return try_rendering(template, [_QUESTION]) != try_rendering(template, [_QUESTION], None, {"enable_thinking": True})


def mentions(template: str, word: str) -> bool:
    """Whether it has this role, or this type of part, as a string."""
    return f"'{word}'" in template or f'"{word}"' in template


def _chat_with(role: str, content: object) -> list[Message]:
    """The shortest chat in which a message of this role may stand."""
    message = {"role": role, "content": content}
    match role:
        case "system" | "developer":
            return [message, _QUESTION]
        case "assistant":
            return [_QUESTION, message, _QUESTION]
        case "tool":
            return [_QUESTION, calling({"x": "y"}), result_of_call(content)]
    return [message]


def calling(arguments: object) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": _FUNCTION, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def result_of_call(content: object) -> Message:
    return {"role": "tool", "content": content, "tool_call_id": _CALL_ID, "name": _FUNCTION}


def try_rendering(
    template: str,
    messages: list[Message],
    tools: list[dict[str, Any]] | None = None,
    variables: Mapping[str, Any] | None = None,
) -> str:
    """Empty if the template fails."""
    chat = {**(variables or {}), "messages": messages, "tools": tools, "add_generation_prompt": True}
    try:
        return render_chat(template, chat, {"bos_token": "", "eos_token": ""})
    except TemplateStoppedError:
        raise
    except InputError:
        return ""
