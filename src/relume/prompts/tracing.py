"""Finds out whether a template shows all of a chat, by rendering it with a number in place of each text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from relume.prompts.contents import is_data, is_empty, is_parts, is_text_part
from relume.prompts.message_forms import function_of, in_form_of, with_function
from relume.prompts.template_probes import try_rendering
from relume.prompts.tools_as_text import RESULT_TAGS, is_result_as_text
from relume.text.chat_template import REASONING_KEYS
from relume.types.chat_history import SYSTEM_ROLES, Message
from relume.types.settings import brief

_PREFIX = "27182818284590452353"  # digits pass unchanged through a template's filters
_TRACER = re.compile(_PREFIX + "[0-9]{9}")


def _meaning(role: str) -> str:
    return f"a message of the role {brief(role)}"


_SYSTEM_MEANINGS = frozenset(map(_meaning, SYSTEM_ROLES))


def lost_from(
    messages: Sequence[Message], template: str, tools: list[dict[str, Any]], variables: Mapping[str, Any]
) -> list[str] | None:
    """What the template leaves out, in words, or None if it fails. Past thoughts are its own to drop.

    A later system message that is moved up counts as left out: there it means something else, and ends all caching.
    """
    tracers = _Tracers()
    traced = [tracers.put_in(in_form_of(template, message)) for message in messages]
    if not (text := try_rendering(template, traced, tools or None, variables)):
        return None
    places = {found[0]: found.start() for found in _TRACER.finditer(text)}
    lost, turns_end = [], 0
    for tracer, meaning in tracers.meanings.items():
        if tracer not in places or (meaning in _SYSTEM_MEANINGS and places[tracer] < turns_end):
            lost.append(meaning)
        elif meaning not in _SYSTEM_MEANINGS:
            turns_end = max(turns_end, places[tracer])
    return lost


class _Tracers:
    """Each text keeps its type, and a blank one stays, since templates ask about both."""

    def __init__(self) -> None:
        self.meanings: dict[str, str] = {}

    def put_in(self, message: Message) -> Message:
        traced = message | {key: "Hm." for key in REASONING_KEYS if message.get(key)}
        content, meaning = message["content"], _meaning(message["role"])
        if is_parts(content) and not is_data(message):  # pictures are counted later
            traced["content"] = [self._in_part(part, meaning) for part in content]
        else:
            traced["content"] = self._for(content, meaning)
        if is_result_as_text(message) and isinstance(traced["content"], str):
            traced["content"] = traced["content"].join(RESULT_TAGS)
        if "tool_calls" in message:
            traced["tool_calls"] = [self._in_call(call) for call in message["tool_calls"]]
        return traced

    def _in_part(self, part: dict[str, Any], meaning: str) -> dict[str, Any]:
        return part | {"text": self._for(part["text"], meaning)} if is_text_part(part) else part

    def _in_call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = function_of(call)["arguments"]
        # Also a call without arguments must be seen.
        return with_function(call, arguments=self._for(arguments or {}, "a tool call"))

    def _for(self, content: Any, meaning: str) -> Any:
        if is_empty(content) or (isinstance(content, str) and content.isspace()):
            return content
        tracer = f"{_PREFIX}{len(self.meanings):09}"
        self.meanings[tracer] = meaning
        if isinstance(content, str):
            return tracer
        return [tracer] if isinstance(content, list | tuple) else {"x": tracer}
