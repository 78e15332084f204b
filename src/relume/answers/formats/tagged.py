"""What the formats share that write each argument between tags: a string as it is, and any other value as JSON."""

import json
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from relume.answers.argument_rules import ArgumentRules, allowed_values, literal
from relume.answers.bare_strings import string_patterns
from relume.answers.formats.base import Schemas, Spelling, ToolFormat, make_call, read_name
from relume.answers.formats.own_notation import call_rules
from relume.answers.parameters import Alternative, Parameters, types_of
from relume.answers.scanner import NoCallError, Parsing, Scanner
from relume.answers.tools import Tool, ToolCall, ToolUse
from relume.sampling.structure.keywords import quote

_KEY = re.compile(r"[^<>\n]*")
_PYTHON_SPELLINGS = {"boolean": (True, False), "null": (None,)}  # Qwen's templates write these


@dataclass(frozen=True, kw_only=True)
class TaggedFormat(ToolFormat):
    """A call is: opener, second_opener, NAME, name_closer, arguments, inner_closer, closer.

    An argument is: key_opener, KEY, key_closer, value_opener, padding, VALUE, padding, value_closer.
    """

    name_closer: str = ""
    inner_closer: str = ""
    key_opener: str
    key_closer: str
    value_opener: str = ""
    value_closer: str
    padding: str = ""

    @property
    def tags_in_value(self) -> list[str]:
        """Its closer, and those that may show where that was forgotten."""
        tags = [self.value_closer, self.closer]
        if line := self.padding:
            tags += [line + self.key_opener, line + self.inner_closer, self.opener + line + self.second_opener]
        return tags

    def parse(self, scanner: Scanner, tools: Schemas) -> Parsing[list[ToolCall]]:
        yield from scanner.take(self.opener)
        yield from _tag(scanner, self.second_opener)
        name = yield from read_name(scanner, tools)
        yield from _tag(scanner, self.name_closer)
        parameters = Parameters(tools[name])
        arguments: dict[str, Any] = {}
        yield from scanner.blanks()
        while (yield from scanner.take(self.key_opener)):
            key = (yield from scanner.run(_KEY)).strip()
            yield from scanner.expect(self.key_closer)
            yield from _tag(scanner, self.value_opener)
            arguments[key] = None
            text = yield from self._value(scanner, parameters.names, arguments)
            arguments[key] = parameters.typed(key, text.removeprefix(self.padding).removesuffix(self.padding))
        if (yield from scanner.take(self.inner_closer)):
            yield from scanner.blanks()
        elif not ((yield from scanner.peek(self.closer, *self.openers)) or (yield from scanner.has_stopped())):
            raise NoCallError
        yield from scanner.take(self.closer)
        return [make_call(name, arguments)]

    def _value(self, scanner: Scanner, listed: Container[str], given: Container[str]) -> Parsing[str]:
        """Nothing in it is escaped, so a tag ends it only if what follows looks like the rest of a call."""
        start, tags = scanner.mark(), self.tags_in_value
        while True:
            yield from scanner.until(*tags)
            end = scanner.mark()
            tag = yield from scanner.take(*tags)
            if tag == self.value_closer:
                yield from scanner.blanks()
                ends = (yield from self._at_argument(scanner)) or (yield from self._at_end_of_call(scanner))
            elif tag.startswith(self.opener):  # a call is quoted in the value
                ends = False
                yield from scanner.until(self.closer)
            elif tag == self.closer:
                yield from scanner.blanks()
                if ends := bool((yield from scanner.peek(self.opener)) or (yield from scanner.has_stopped())):
                    scanner.put_back(end)
            else:
                scanner.put_back(end)
                yield from scanner.take(self.padding)
                key = yield from self._at_argument(scanner)
                ends = (key in listed and key not in given) or (yield from self._at_end_of_call(scanner))
                end = scanner.mark() if ends else end
            if ends:
                return scanner.taken(start, end)

    def _at_argument(self, scanner: Scanner) -> Parsing[str]:
        """The key of the argument that comes next, if one does."""
        start, key = scanner.mark(), ""
        if (yield from scanner.take(self.key_opener)):
            key = yield from scanner.run(_KEY)
            key = key if (yield from scanner.peek(self.key_closer)) else ""
        scanner.put_back(start)
        return key

    def _at_end_of_call(self, scanner: Scanner) -> Parsing[bool]:
        start = scanner.mark()
        inner = yield from scanner.take(self.inner_closer)
        gap = yield from scanner.blanks()
        ends = bool((yield from scanner.peek(self.closer, *self.openers)) or (yield from scanner.at_end()))
        scanner.put_back(start)
        return ends or bool(inner and gap.startswith("\n\n"))

    def argument_rules(self, tool: Tool, prefix: str, spell: Spelling) -> ArgumentRules:
        """For the arguments alone, without a call around them."""
        return _TaggedRules(self, literal(self.padding), tool, prefix, spell)

    def rules(self, use: ToolUse, spell: Spelling) -> dict[str, str]:
        gap = literal(self.padding) if self.padding else '"\\n"?'
        head, tail = f"{spell(self.name_closer)} {gap}", f"{spell(self.inner_closer)} {gap * bool(self.inner_closer)}"
        rules = call_rules(use, spell, partial(_TaggedRules, self, gap), head, f"{tail} {spell(self.closer)}")
        opening = f"{gap} {spell(self.second_opener)}" if self.second_opener else ""
        more = f'("\\n"? {spell(self.opener)} {opening} call)*' if use.parallel else ""
        return rules | {"late_calls": f"call {more}", "calls": f"{opening} late_calls"}


class _TaggedRules(ArgumentRules):
    key_pattern = r"[^<>\s]+"

    def __init__(self, form: TaggedFormat, gap: str, tool: Tool, prefix: str, spell: Spelling) -> None:
        super().__init__(tool, prefix, spell)
        self._form, self._gap, self._closer = form, gap, form.padding + form.value_closer

    def argument(self, name: str, schemas: Sequence[Any]) -> str:
        if not _KEY.fullmatch(name) or name != name.strip():
            raise ValueError(f"this model's calls have no way to write the name {quote(name)}")
        return self.other_argument(literal(name), schemas)

    def other_argument(self, key: str, schemas: Sequence[Any]) -> str:
        form, options = self._form, self.alternatives(schemas)
        values = [rule for each in options for rule in self._values(each)]
        if any(self._is_any_string(each) for each in options):  # every other value is such a text too
            values = [self._text([])]
        if not (value := self.any_of(values)):
            return ""
        before_value = f"{self._gap} {self.spell(form.value_opener)}"
        return f"{self.spell(form.key_opener)} {key} {self.spell(form.key_closer)} {before_value} {value} {self._gap}"

    def _is_any_string(self, alternative: Alternative) -> bool:
        unlisted = "string" in types_of(alternative) and allowed_values(alternative) is None
        return unlisted and not string_patterns(alternative, self.strict)

    def _values(self, alternative: Alternative) -> list[str]:
        """Each with its closer."""
        self.check(alternative, "")
        types, rules = types_of(alternative), []
        if (listed := allowed_values(alternative)) is None:
            listed = [value for kind, values in _PYTHON_SPELLINGS.items() if kind in types for value in values]
            if others := sorted(types - {"string", *_PYTHON_SPELLINGS}):
                rules.append(f"{self.json([*alternative, {'type': others}])} {self.spell(self._closer)}")
            if "string" in types:
                rules.append(self._text(string_patterns(alternative, self.strict)))
        texts = [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in listed]
        texts += [str(value) for value in listed if value is None or isinstance(value, bool)]
        return rules + [f"{literal(text)} {self.spell(self._closer)}" for text in texts]

    def _text(self, patterns: list[str]) -> str:
        return self.text_through(patterns, self._closer, self._form.tags_in_value)


def _tag(scanner: Scanner, tag: str) -> Parsing[None]:
    if tag:
        yield from scanner.blanks()
        yield from scanner.expect(tag)
