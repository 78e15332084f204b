"""Mistral: `[TOOL_CALLS][{"name": ..., "arguments": ...}]`, and in later models `[TOOL_CALLS]name[ARGS]{...}`."""

import re
from typing import Any

from relume.answers.formats.json_calls import JsonToolFormat

_MARKERS = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
_NAME_FIRST = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")


class _MistralFormat(JsonToolFormat):
    """Reads both forms, whichever the template writes."""

    def decode(self, text: str, start: int) -> tuple[Any, int]:
        if not (named := _NAME_FIRST.match(text, start)):
            return super().decode(text, start)
        arguments, end = super().decode(text, named.end())
        return {"name": named[1], "arguments": arguments}, end


MISTRAL = _MistralFormat(
    signature=r'\[TOOL_CALLS\] ?\[\{"name": "probe"',
    markers=_MARKERS,
    opener="[TOOL_CALLS]",
    first="[",
    head='{"name": "NAME", "arguments": ',
    between=", ",
    last="]",
)
MISTRAL_NAME_FIRST = _MistralFormat(
    signature=r"\[TOOL_CALLS\]probe\[",
    markers=_MARKERS,
    opener="[TOOL_CALLS]",
    head="NAME[ARGS]",
    tail="",
    between="[TOOL_CALLS]",
)
