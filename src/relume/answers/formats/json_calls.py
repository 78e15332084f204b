"""What the formats share whose calls are JSON."""

import re
from dataclasses import dataclass
from typing import Any

from relume.answers.formats.base import Schemas, Spelling, ToolFormat, known_name, make_call
from relume.answers.json_rule import json_rule
from relume.answers.literals import read_value, value_of
from relume.answers.scanner import NoCallError, Parsing, Scanner
from relume.answers.tools import ToolCall, ToolUse

FENCE = "```"
_LANGUAGE = re.compile(r"\w*")
_STRAY_CLOSERS = re.compile(r"[\s}\],;]*")
_FIRST_KEYS = [
    quote + key + quote for key in ("name", "arguments", "parameters", "type", "function") for quote in "\"'"
]


@dataclass(frozen=True, kw_only=True)
class JsonToolFormat(ToolFormat):
    """Calls are written as: opener, first, head, arguments, tail, (between, head, arguments, tail)..., last."""

    head: str = '{"name": "NAME", "arguments": '  # NAME stands for the function's name
    tail: str = "}"
    between: str | None = None  # None if an answer holds one call only
    first: str = ""
    last: str = ""

    def parse(self, scanner: Scanner, tools: Schemas) -> Parsing[list[ToolCall]]:
        if not (yield from scanner.take(self.opener)):
            return (yield from read_untagged(scanner, tools))
        fenced = yield from open_fence(scanner)
        calls = yield from self.read_calls(scanner, tools)
        while self.closer:  # in which a model may write several objects, or close one twice
            yield from scanner.run(_STRAY_CLOSERS)
            if not (yield from scanner.peek("{")):
                break
            calls += yield from self.read_calls(scanner, tools)
        if fenced:
            yield from close_fence(scanner)
        yield from self.close(scanner)
        return calls

    def read_calls(self, scanner: Scanner, tools: Schemas) -> Parsing[list[ToolCall]]:
        return _calls((yield from read_value(scanner, self.closer)), tools, default_arguments={})

    def rules(self, use: ToolUse, spell: Spelling) -> dict[str, str]:
        rules = {}
        for index, tool in enumerate(use.tools):
            arguments = json_rule(tool.arguments_schema, tool.strict)
            rules[f"call{index}"] = f"{spell(self.head.replace('NAME', tool.name))} {arguments} {spell(self.tail)}"
        rules["call"] = " | ".join(rules)
        more = f"({spell(self.between)} call)*" if use.parallel and self.between else ""
        first = f'" "? {spell(self.first)}' if self.first else ""
        return rules | {"calls": f"{first} call {more} {spell(self.last)}"}


def read_untagged(scanner: Scanner, tools: Schemas) -> Parsing[list[ToolCall]]:
    """Calls that nothing marks as such. Other JSON is given up at its first key, so that it can stream."""
    start = scanner.mark()
    if (yield from scanner.take("[")):
        yield from scanner.blanks()
    yield from scanner.expect("{")
    yield from scanner.blanks()
    if not (yield from scanner.peek(*_FIRST_KEYS)):
        raise NoCallError
    scanner.put_back(start)
    return _calls((yield from read_value(scanner)), tools, default_arguments=None)


def open_fence(scanner: Scanner) -> Parsing[bool]:
    yield from scanner.blanks()
    if fence := (yield from scanner.take(FENCE)):
        yield from scanner.run(_LANGUAGE)
        yield from scanner.blanks()
    return bool(fence)


def close_fence(scanner: Scanner) -> Parsing[None]:
    yield from scanner.blanks()
    yield from scanner.take(FENCE)


def call_with(name: str, arguments: Any) -> ToolCall:
    """The arguments may be JSON within a string, as the APIs write them."""
    if isinstance(arguments, str):
        arguments = value_of(arguments.strip() or "{}")
    return make_call(name, arguments)


def _calls(value: Any, tools: Schemas, default_arguments: dict[str, Any] | None) -> list[ToolCall]:
    calls = []
    for item in value if isinstance(value, list) and value else [value]:
        if not isinstance(item, dict):
            raise NoCallError
        function = item["function"] if isinstance(item.get("function"), dict) else item
        arguments = function.get("arguments", function.get("parameters"))
        if arguments is None:
            if function.keys() - {"name", "type", "id", "arguments", "parameters"}:  # they would be lost
                raise NoCallError
            arguments = default_arguments
        calls.append(call_with(known_name(function.get("name"), tools), arguments))
    return calls
