"""A tool's schema as rules of a grammar, for the formats whose arguments are not one JSON object."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from relume.answers.bare_strings import ANY_TEXT, holding, regex
from relume.answers.formats.base import Spelling
from relume.answers.json_rule import json_rule, standalone
from relume.answers.parameters import Alternative, alternatives, types_of
from relume.answers.tools import Tool
from relume.sampling.structure import limits
from relume.sampling.structure.conjunctions import Gatherer
from relume.sampling.structure.keywords import UNENFORCED, listed_values, quote, type_of
from relume.sampling.structure.members import (
    closed_names,
    item_schemas,
    listed_names,
    property_schemas,
    required_names,
)
from relume.sampling.structure.references import References

_LEFT_TO_JSON = ("minProperties", "maxProperties", "patternProperties", "propertyNames")


class ArgumentRules(ABC):
    """Writes the rules of one tool. Each method gives an expression, or "" if no value can satisfy it.

    What cannot be enforced raises ValueError.
    """

    separator = ""  # between two arguments, as an expression
    key_pattern = r"[A-Za-z_][A-Za-z0-9_]*"  # of the keys that the schema does not list

    def __init__(self, tool: Tool, prefix: str, spell: Spelling) -> None:
        self.rules: dict[str, str] = {}
        self.spell, self.strict = spell, tool.strict
        self._schema, self._prefix = tool.arguments_schema, prefix
        self._gatherer, self._references = Gatherer(self._schema, not tool.strict), References(self._schema)

    @abstractmethod
    def argument(self, name: str, schemas: Sequence[Any]) -> str:
        """A key that the schema lists, and its value."""

    @abstractmethod
    def other_argument(self, key: str, schemas: Sequence[Any]) -> str:
        """`key` is a terminal."""

    def in_order(self, names: list[str]) -> list[str]:
        return names

    def arguments(self) -> str:
        if not (rule := self.any_of([self.members(each) for each in self.alternatives([self._schema])])):
            raise ValueError("no arguments satisfy them")
        return rule

    def alternatives(self, schemas: Sequence[Any]) -> list[Alternative]:
        return alternatives(self._gatherer, schemas)

    def json(self, schemas: Sequence[Any]) -> str:
        return self.rule(json_rule(standalone(schemas, self._references), self.strict))

    def rule(self, body: str, terminal: bool = False) -> str:
        name = f"{self._prefix}_{len(self.rules)}"
        name = name.upper() if terminal else name
        self.rules[name] = body
        return name

    def text_through(self, patterns: Sequence[str], closer: str, tags: Sequence[str]) -> str:
        """A bare string and its closer. It holds none of the tags, at which a reader might end it."""
        text = self.rule(f"{' & '.join(map(regex, patterns or [ANY_TEXT]))} & ~{regex(holding(tags))}", terminal=True)
        if self.spell.is_token(closer):
            return f"{text} {self.spell(closer)}"
        return self.rule(f"{text} {literal(closer)}", terminal=True)  # one lexeme, or the text would eat into it

    def any_of(self, options: Sequence[str]) -> str:
        possible = list(dict.fromkeys(filter(None, options)))
        return self.rule(" | ".join(possible)) if possible else ""

    def members(self, alternative: Alternative) -> str:
        """Those of an object, without its brackets: the listed ones in order, and then any others."""
        self.check(alternative, "object")
        required, closed = set(required_names(alternative)), closed_names(alternative)
        names = self.in_order(closed or list(dict.fromkeys(listed_names(alternative) + required_names(alternative))))
        if len(names) > limits.PROPERTIES:
            raise ValueError(f"an object has {len(names):,} properties, but the limit is {limits.PROPERTIES:,}")
        rest = self._other_members(alternative, names) if closed is None else ""  # one or more of what is left
        may_end = True
        for name in reversed(names):
            if member := self.argument(name, property_schemas(alternative, name)):
                more = f"({self.separator} {rest}){'?' * may_end}" if rest else ""
                skipped = f" | {rest}" if rest and name not in required else ""
                rest, may_end = self.rule(f"{member} {more}{skipped}"), may_end and name not in required
            elif name in required:
                return ""
        return self.rule(rest + "?" * may_end if rest else '""')

    def check(self, alternative: Alternative, kind: str) -> None:
        """Refuses, for a strict tool, the keywords that these rules would pass over."""
        for member in alternative:
            loose = [key for key in _LEFT_TO_JSON if kind == "object" and _restricts(member, key)]
            for keyword, (applies_to, forbids_nothing) in UNENFORCED.items():
                if keyword in member and applies_to in (None, kind) and not forbids_nothing(member[keyword], member):
                    loose.append(keyword)
            if loose:
                self._gatherer.pass_over(f"the keyword {loose[0]} cannot be enforced in this model's calls")

    def _other_members(self, alternative: Alternative, names: list[str]) -> str:
        schemas = [
            member.get("additionalProperties", member.get("unevaluatedProperties", True))
            for member in alternative
            if not member.get("patternProperties")
        ]
        key = " & ~".join([regex(self.key_pattern), *map(literal, names)])
        member = self.other_argument(self.rule(key, terminal=True), schemas)
        return member and self.rule(f"{member} ({self.separator} {member})*")


class NestedRules(ArgumentRules):
    """For the notations that have their own way to write nested values too."""

    constants: dict[Any, tuple[str, ...]]  # the spellings of True, False and None

    def __init__(self, tool: Tool, prefix: str, spell: Spelling) -> None:
        super().__init__(tool, prefix, spell)
        self._values: dict[tuple[tuple[int, ...], ...], str] = {}

    @abstractmethod
    def string(self, alternative: Alternative) -> str: ...

    @abstractmethod
    def object(self, alternative: Alternative) -> str: ...

    @abstractmethod
    def constant(self, value: Any) -> str:
        """A listed string or object."""

    def value(self, schemas: Sequence[Any]) -> str:
        if not (options := self.alternatives(schemas)):
            return ""
        if (key := tuple(tuple(map(id, each)) for each in options)) not in self._values:
            self._values[key] = name = self.rule("")  # named first, since it may contain itself
            self.rules[name] = self.any_of([rule for each in options for rule in self._kinds(each)])
            if not self.rules[name]:
                raise ValueError(f"no value satisfies {quote(schemas[0])}")
        return self._values[key]

    def listed(self, value: Any) -> str:
        if isinstance(value, list):
            return f'"[" {f" {self.separator} ".join(map(self.listed, value))} "]"'
        if value is None or isinstance(value, bool):
            return f"({' | '.join(map(literal, self.constants[value]))})"
        return self.constant(value) if isinstance(value, str | dict) else literal(json.dumps(value))

    def _kinds(self, alternative: Alternative) -> list[str]:
        self.check(alternative, "")
        if (listed := allowed_values(alternative)) is not None:
            return [self.listed(value) for value in listed]
        types = types_of(alternative)
        numbers = [kind for kind in ("number", "integer") if kind in types][:1]
        constants = [True, False] * ("boolean" in types) + [None] * ("null" in types)
        writers = {"string": self.string, "array": self._array, "object": self.object}
        return [
            *(self.json([*alternative, {"type": kind}]) for kind in numbers),
            *map(self.listed, constants),
            *(write(alternative) for kind, write in writers.items() if kind in types),
        ]

    def _array(self, alternative: Alternative) -> str:
        self.check(alternative, "array")
        layouts = [item_schemas(member) for member in alternative]
        least = int(max((member.get("minItems", 0) for member in alternative), default=0))
        most = int(min([limits.ITEMS, *(member.get("maxItems", limits.ITEMS) for member in alternative)]))
        heads = min(max([1, *(len(first) for first, _ in layouts)]), most)  # the first item has no separator
        rule = ""
        if most > heads and (item := self.value([rest for _, rest in layouts])):
            rule = f"({self.separator} {item}){{{max(least - heads, 0)},{most - heads if most < limits.ITEMS else ''}}}"
        elif least > heads:
            return ""
        for index in reversed(range(heads)):
            if item := self.value([first[index] if index < len(first) else rest for first, rest in layouts]):
                rule = self.rule(f"({self.separator * bool(index)} {item} {rule}){'?' * (index >= least)}")
            elif index < least:
                return ""
            else:
                rule = ""
        return f'"[" {rule} "]"'


def allowed_values(alternative: Alternative) -> list[Any] | None:
    """Those that each `const` and `enum` lists, and whose type is allowed. None if there is no list."""
    lists = [listed for member in alternative if (listed := listed_values([member])) is not None]
    if not lists:
        return None
    types, others = types_of(alternative), [set(map(json.dumps, listed)) for listed in lists[1:]]
    return [
        value for value in lists[0] if type_of(value) in types and all(json.dumps(value) in each for each in others)
    ]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark takes no bare DEL


def _restricts(member: dict[str, Any], keyword: str) -> bool:
    harmless: dict[str, list[Any]]
    harmless = {"minProperties": [0], "patternProperties": [{}], "propertyNames": [True, {}, {"type": "string"}]}
    return keyword in member and member[keyword] not in harmless.get(keyword, [])
