"""What the formats share whose calls are JSON."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from relume.answers.formats.base import Spell, ToolFormat
from relume.answers.json_rule import json_rule
from relume.answers.tools import Schema, ToolCall, ToolUse
from relume.types.errors import InputError

_BLANKS = re.compile(r"\s*")
_JSON = json.JSONDecoder()
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True, kw_only=True)
class JsonToolFormat(ToolFormat):
    """Calls are written as: opener, first, head, arguments, tail, closer, (between, head, arguments...), last."""

    head: str  # NAME stands for the function's name
    tail: str = "}"
    between: str | None = None  # None if an answer holds one call only
    first: str = ""
    last: str = ""

    def parse(self, text: str, tools: Mapping[str, Schema], final: bool) -> tuple[list[ToolCall], int] | None:
        has_opener = text.startswith(self.opener)
        try:
            value, end = self.decode(text, _after_blanks(text, len(self.opener) if has_opener else 0))
            items = value if isinstance(value, list) else [value]
            calls = [_call(item, {} if has_opener else None) for item in items]
        except (ValueError, TypeError, LookupError, RecursionError):
            return None
        if self.closer:
            end = _after_blanks(text, end)
            if not (text.startswith(self.closer, end) or (final and end == len(text))):
                return None
        return (calls, end + len(self.closer)) if calls and all(call.name in tools for call in calls) else None

    def decode(self, text: str, start: int) -> tuple[Any, int]:
        """The call or list of calls that begins at `start`, and its end."""
        return _JSON.raw_decode(text, start)

    def rules(self, use: ToolUse, spell: Spell) -> dict[str, str]:
        rules = {}
        for index, tool in enumerate(use.tools):
            schema = {"type": "object", **(tool.parameters or _NO_ARGUMENTS)}
            if schema["type"] != "object":  # what the grammar enforced would not parse as a call
                raise InputError(f'the parameters of {tool.name} must be a schema of type "object"')
            head, tail = self.head.replace("NAME", tool.name), self.tail + self.closer
            rules[f"call{index}"] = f"{spell(head)} {json_rule(schema, tool.strict)} {spell(tail)}"
        rules["call"] = " | ".join(rules)
        more = f"({spell(self.between)} call)*" if use.parallel and self.between else ""
        first = f'" "? {spell(self.first)}' if self.first else ""
        return rules | {"calls": f"{first} call {more} {spell(self.last)}"}


def _after_blanks(text: str, start: int) -> int:
    return match.end() if (match := _BLANKS.match(text, start)) else start


def _call(item: Any, default_arguments: dict[str, Any] | None) -> ToolCall:
    name, arguments = item["name"], item.get("arguments", item.get("parameters", default_arguments))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
