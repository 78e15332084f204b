"""Mistral: `[TOOL_CALLS][{"name": ..., "arguments": ...}]`, and in later models `[TOOL_CALLS]name[ARGS]{...}`."""

import re

from relume.answers.formats.base import Schemas, ThoughtFormat, read_name
from relume.answers.formats.json_calls import JsonToolFormat, call_with
from relume.answers.literals import read_value
from relume.answers.scanner import Parsing, Scanner
from relume.answers.tools import ToolCall
from relume.text import markers

_MARKERS = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
_CALL_ID = re.compile(r"\w*")

MISTRAL_THOUGHT = ThoughtFormat(
    signature=r"\[THINK\]", opener="[THINK]", closer="[/THINK]", markers=markers.MISTRAL_THOUGHT
)


class _MistralFormat(JsonToolFormat):
    """Reads both forms, whichever the template writes."""

    def read_calls(self, scanner: Scanner, tools: Schemas) -> Parsing[list[ToolCall]]:
        if (yield from scanner.peek("[", "{")):
            return (yield from super().read_calls(scanner, tools))
        name = yield from read_name(scanner, tools)
        if (yield from scanner.take("[CALL_ID]")):
            yield from scanner.run(_CALL_ID)
        yield from scanner.take("[ARGS]")
        return [call_with(name, (yield from read_value(scanner, self.opener)))]


MISTRAL = _MistralFormat(
    signature=r'\[TOOL_CALLS\] ?\[\{"name": "probe"',
    markers=_MARKERS,
    opener="[TOOL_CALLS]",
    first="[",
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
