"""Gemma 4: `<|tool_call>call:NAME{KEY:VALUE}<tool_call|>`, with bare, sorted keys and strings between `<|"|>`."""

import re
from collections.abc import Sequence
from typing import Any

from relume.answers.argument_rules import NestedRules, literal
from relume.answers.bare_strings import string_patterns
from relume.answers.formats.base import Schemas, Spelling, ThoughtFormat, ToolFormat, known_name
from relume.answers.formats.json_calls import call_with
from relume.answers.formats.own_notation import call_rules
from relume.answers.literals import BARE_KEY, GEMMA_QUOTE, read_value
from relume.answers.parameters import Alternative
from relume.answers.scanner import Parsing, Scanner
from relume.answers.tools import ToolCall, ToolUse
from relume.text import markers

_NAME = re.compile(r"[^\s{<]*")

GEMMA_THOUGHT = ThoughtFormat(
    signature=r"<\|channel>", opener="<|channel>thought", closer="<channel|>", markers=markers.GEMMA_THOUGHT
)


class _GemmaFormat(ToolFormat):
    def parse(self, scanner: Scanner, tools: Schemas) -> Parsing[list[ToolCall]]:
        yield from scanner.take(self.opener)
        yield from scanner.blanks()
        name = known_name((yield from scanner.run(_NAME)).removeprefix("call:"), tools)
        empty = yield from scanner.peek(self.closer)
        call = call_with(name, {} if empty else (yield from read_value(scanner, self.closer)))
        yield from self.close(scanner)
        return [call]

    def rules(self, use: ToolUse, spell: Spelling) -> dict[str, str]:
        rules = call_rules(use, spell, _GemmaRules, '"{"', f'"}}" {spell(self.closer)}')
        more = f'({spell(self.opener)} "call:" call)*' if use.parallel else ""
        return rules | {"calls": f'"call:" call {more}'}


class _GemmaRules(NestedRules):
    separator = '","'
    key_pattern = r"""[^:,{}<"'\\\s]([^:,{}<"'\\\n]*[^:,{}<"'\\\s])?"""
    constants = {True: ("true",), False: ("false",), None: ("null", "None")}  # noqa: RUF012

    def in_order(self, names: list[str]) -> list[str]:
        return sorted(names, key=str.lower)

    def argument(self, name: str, schemas: Sequence[Any]) -> str:
        return self.other_argument(self._key(name), schemas)

    def other_argument(self, key: str, schemas: Sequence[Any]) -> str:
        return (value := self.value(schemas)) and f'{key} ":" {value}'

    def string(self, alternative: Alternative) -> str:
        self.check(alternative, "string")
        text = self.text_through(string_patterns(alternative, self.strict), GEMMA_QUOTE, [GEMMA_QUOTE])
        return f"{self.spell(GEMMA_QUOTE)} {text}"

    def object(self, alternative: Alternative) -> str:
        return (members := self.members(alternative)) and f'"{{" {members} "}}"'

    def constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self.spell(GEMMA_QUOTE)} {literal(value)} {self.spell(GEMMA_QUOTE)}"
        members = (f'{self._key(name)} ":" {self.listed(value[name])}' for name in self.in_order(list(value)))
        return '"{" ' + ' "," '.join(members) + ' "}"'

    def _key(self, name: str) -> str:
        return literal(name) if name and BARE_KEY.fullmatch(name) and name == name.strip() else self.constant(name)


GEMMA = _GemmaFormat(
    signature=r"<\|tool_call>call:probe\{",
    markers=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
    opener="<|tool_call>",
    closer="<tool_call|>",
)
