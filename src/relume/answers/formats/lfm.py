"""LFM2 and LFM2.5: `<|tool_call_start|>[NAME(KEY=VALUE, ...), ...]<|tool_call_end|>`, much as in Python."""

import json
import re
from collections.abc import Container, Sequence
from typing import Any

from relume.answers.argument_rules import NestedRules, literal
from relume.answers.bare_strings import regex, string_patterns
from relume.answers.formats.base import Schemas, Spelling, ToolFormat, make_call, read_name
from relume.answers.formats.json_calls import close_fence, open_fence, read_untagged
from relume.answers.formats.own_notation import call_rules
from relume.answers.literals import read_value, unescaped
from relume.answers.parameters import Alternative, Parameters
from relume.answers.scanner import NoCallError, Parsing, Scanner
from relume.answers.tools import ToolCall, ToolUse

_KEY = re.compile(r"""[^=,()<"'\n]*""")
_NAME = re.compile(r"[\w.:/$-]*")
_ESCAPED = re.compile(r"\\.", re.DOTALL)
_ESCAPE = r"""\\(["'\\/bfnrt]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})"""
_ANY_STRING = regex("|".join(rf"{quote}([^{quote}\\]|{_ESCAPE})*{quote}" for quote in "'\""))


class _LfmFormat(ToolFormat):
    def parse(self, scanner: Scanner, tools: Schemas) -> Parsing[list[ToolCall]]:
        yield from scanner.take(self.opener)
        yield from open_fence(scanner)
        if (yield from scanner.peek("{", "[{")):  # it writes JSON if the system message asks for that
            calls = yield from read_untagged(scanner, tools)
        else:
            yield from scanner.take("[")
            calls = [(yield from self._call(scanner, tools))]
            while (yield from _after_comma(scanner)) and not (yield from scanner.peek("]")):
                calls.append((yield from self._call(scanner, tools)))
            yield from scanner.take("]")
        yield from close_fence(scanner)
        yield from self.close(scanner)
        return calls

    def _call(self, scanner: Scanner, tools: Schemas) -> Parsing[ToolCall]:
        name, arguments = (yield from read_name(scanner, tools)), {}
        listed = Parameters(tools[name]).names
        yield from scanner.expect("(")
        yield from scanner.blanks()
        while not (yield from scanner.take(")")):
            key = (yield from scanner.run(_KEY)).strip()
            yield from scanner.expect("=")
            yield from scanner.blanks()
            if (quote := (yield from scanner.peek('"""', "'''", '"', "'"))) in ('"', "'"):
                arguments[key] = yield from self._string(scanner, quote, listed, tools)
            else:
                arguments[key] = yield from read_value(scanner, self.closer)
            if not (yield from _after_comma(scanner)) and not (yield from scanner.peek(")")):
                if (yield from scanner.peek("]", self.closer)) or (yield from scanner.has_stopped()):
                    break
                raise NoCallError
        return make_call(name, arguments)

    def _string(self, scanner: Scanner, quote: str, listed: set[str], tools: Schemas) -> Parsing[str]:
        """The templates escape nothing in an argument. So one that Python could not read is taken to the letter."""
        yield from scanner.take(quote)
        start, has_bare_quote = scanner.mark(), False
        while True:
            yield from scanner.until(quote, "\\")
            end = scanner.mark()
            if (yield from scanner.take(quote, "\\")) != quote:
                yield from scanner.character()
            elif (yield from self._at_end_of_argument(scanner, listed if has_bare_quote else None, tools)):
                text = scanner.taken(start, end)
                has_bare_line_end = "\n" in text and "\\" + quote not in _ESCAPED.findall(text)
                return text if has_bare_quote or has_bare_line_end else unescaped(text)
            else:
                has_bare_quote = True

    def _at_end_of_argument(self, scanner: Scanner, keys: set[str] | None, tools: Schemas) -> Parsing[bool]:
        """Whether one of the keys comes next (any, if None), or another call, or the end of the calls."""
        start = scanner.mark()
        names: Container[str] | None
        comma, names, sign = (yield from _after_comma(scanner)), keys, "="
        if (yield from scanner.take(")")):
            comma, names, sign = (yield from _after_comma(scanner)), tools, "("
        if comma and (name := (yield from scanner.run(_NAME if sign == "(" else _KEY)).strip()):
            ends = (names is None or name in names) and bool((yield from scanner.peek(sign)))
        else:
            yield from scanner.take("]")
            yield from close_fence(scanner)
            yield from scanner.blanks()
            ends = bool((yield from scanner.peek(self.closer))) or (yield from scanner.at_end())
        scanner.put_back(start)
        return ends

    def rules(self, use: ToolUse, spell: Spelling) -> dict[str, str]:
        more = '(", " call)*' if use.parallel else ""
        return call_rules(use, spell, _LfmRules, '"("', '")"') | {"calls": f'"[" call {more} "]" {spell(self.closer)}'}


class _LfmRules(NestedRules):
    """The templates write an argument that is an object as JSON, but an object in a list as Python does."""

    separator = '", "'
    constants = {True: ("True", "true"), False: ("False", "false"), None: ("None", "null")}  # noqa: RUF012
    _in_object = False

    def argument(self, name: str, schemas: Sequence[Any]) -> str:
        key = f'{self.constant(name)} ": "' if self._in_object else f'{literal(name)} "="'
        return (value := self.value(schemas)) and f"{key} {value}"

    def other_argument(self, key: str, schemas: Sequence[Any]) -> str:
        key = f'{self.string(())} ": "' if self._in_object else f'{key} "="'
        return (value := self.value(schemas)) and f"{key} {value}"

    def string(self, alternative: Alternative) -> str:
        self.check(alternative, "string")
        if not (patterns := string_patterns(alternative, self.strict)):
            return _ANY_STRING
        plain = self.rule(" & ".join(map(regex, [r"[^'\\\n]*", *patterns])), terminal=True)
        single = self.rule(f'"\'" {plain} "\'"', terminal=True)
        return f"({single} | {self.json([*alternative, {'type': 'string'}])})"

    def object(self, alternative: Alternative) -> str:
        outer, self._in_object = self._in_object, True
        members, self._in_object = self.members(alternative), outer
        return members and f'"{{" {members} "}}"'

    def constant(self, value: Any) -> str:
        return f"({literal(json.dumps(value, ensure_ascii=False))} | {literal(repr(value))})"


def _after_comma(scanner: Scanner) -> Parsing[bool]:
    yield from scanner.blanks()
    comma = yield from scanner.take(",")
    yield from scanner.blanks()
    return bool(comma)


LFM = _LfmFormat(
    # Most of its templates write no calls, and are known by how they list the tools.
    signature=r"<\|tool_call_start\|>\[probe\(|List of tools: (<\|tool_list_start\|>)?\[",
    markers=("<|tool_call_start|>", "<|tool_call_end|>"),
    opener="<|tool_call_start|>",
    closer="<|tool_call_end|>",
)
