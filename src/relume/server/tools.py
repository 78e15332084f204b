"""The ways in which models write tool calls."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

# In some vocabularies each of these is one token, and perhaps a control token.
MARKERS = (
    *("<think>", "</think>", "<tool_call>", "</tool_call>"),
    *("<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)

_NAME_FIRST = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]")
_BLANKS = re.compile(r"\s*")
_JSON = json.JSONDecoder()


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as: opener, first, head, arguments, tail, closer, (between, head, arguments...), last."""

    signature: str  # matches how a template of this format writes a past call of `probe`
    opener: str
    head: str  # NAME stands for the function's name
    tail: str = "}"
    closer: str = ""
    between: str | None = None  # None if an answer holds one call only
    first: str = ""
    last: str = ""
    bare: bool = False  # whether an answer may begin with a call that has no opener

    def parse(self, text: str, names: Collection[str], final: bool) -> tuple[list[Call], int] | None:
        """The calls at the start of `text`, and where they end. None unless they are whole and name known tools."""
        has_opener = text.startswith(self.opener)
        start = _after_blanks(text, len(self.opener) if has_opener else 0)
        try:
            named = _NAME_FIRST.match(text, start)
            value, end = _JSON.raw_decode(text, _after_blanks(text, named.end()) if named else start)
            items = [{"name": named[1], "arguments": value}] if named else value if isinstance(value, list) else [value]
            calls = [_call(item, {} if has_opener else None) for item in items]
        except (ValueError, TypeError, LookupError, RecursionError):
            return None
        if self.closer:
            end = _after_blanks(text, end)
            if not (text.startswith(self.closer, end) or (final and end == len(text))):
                return None
        return (calls, end + len(self.closer)) if calls and all(call.name in names for call in calls) else None


def _after_blanks(text: str, start: int) -> int:
    return match.end() if (match := _BLANKS.match(text, start)) else start


def _call(item: Any, default_arguments: dict[str, Any] | None) -> Call:
    name, arguments = item["name"], item.get("arguments", item.get("parameters", default_arguments))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError
    return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))


HERMES = ToolFormat(
    signature=r'<tool_call>\s*\{"name": "probe"',
    opener="<tool_call>",
    head='\n{"name": "NAME", "arguments": ',
    tail="}\n",
    closer="</tool_call>",
    between="\n<tool_call>",
)
LLAMA = ToolFormat(
    signature=r'\{"name": "probe", "parameters": \{"x"',
    opener="<|python_tag|>",
    head='{"name": "NAME", "parameters": ',
    bare=True,
)
MISTRAL = ToolFormat(
    signature=r'\[TOOL_CALLS\] ?\[\{"name": "probe"',
    opener="[TOOL_CALLS]",
    head='{"name": "NAME", "arguments": ',
    between=", ",
    first="[",
    last="]",
)
MISTRAL_NAME_FIRST = ToolFormat(
    signature=r"\[TOOL_CALLS\]probe\[", opener="[TOOL_CALLS]", head="NAME[ARGS]", tail="", between="[TOOL_CALLS]"
)
FORMATS = (HERMES, LLAMA, MISTRAL, MISTRAL_NAME_FIRST)
