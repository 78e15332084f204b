"""All that one value must satisfy, gathered through `$ref` and `allOf`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from relume.sampling.structure import limits
from relume.sampling.structure.keywords import ENFORCED, RESTRICTING, Schema, allows_all, is_schema, quote
from relume.sampling.structure.references import References

_NOTHING: Schema = {"type": []}


class Choice(NamedTuple):
    branches: list[Any]
    exclusive: bool  # oneOf, not anyOf


class Conjunction(NamedTuple):
    members: tuple[Schema, ...] = ()  # their keywords are well formed, and none is `$ref`, allOf, anyOf or oneOf
    choices: tuple[Choice, ...] = ()
    referred: bool = False  # whether a `$ref` led to any of it, so that it may be shared or recursive

    @property
    def key(self) -> tuple[int, ...]:
        return (*map(id, self.members), *(id(choice.branches) for choice in self.choices))


class Gatherer:
    """Also counts the work on a schema, since all of it passes through here."""

    def __init__(self, root: Any, lenient: bool) -> None:
        self.lenient = lenient
        self._references, self._parts = References(root), 0
        self._members: dict[int, tuple[Schema, Schema]] = {}  # by id: the schema, which keeps that id, and its member

    def gather(self, schemas: Iterable[Any], beside: Conjunction | None = None) -> Conjunction:
        members = {id(member): member for member in beside.members} if beside else {}
        choices = {id(choice.branches): choice for choice in beside.choices} if beside else {}
        self.count(len(members) + len(choices))
        waiting, seen, referred = list(schemas)[::-1], set(), False
        while waiting:
            self.count(1)
            if (schema := waiting.pop()) is True or id(schema) in seen:
                continue
            seen.add(id(schema))
            if member := self._member(schema):
                members[id(member)] = member
            if schema is False:
                continue
            for keyword in ("anyOf", "oneOf"):
                if (branches := self._branches(schema, keyword)) is not None:
                    choices[id(branches)] = Choice(branches, keyword == "oneOf")
            waiting += (self._branches(schema, "allOf") or [])[::-1]
            if "$ref" in schema:
                referred = True
                if is_schema(target := self._references.target(schema)):
                    waiting.append(target)
                else:
                    self.pass_over(f"the $ref {quote(schema['$ref'])} points to no part of the schema")
        return Conjunction(tuple(members.values()), tuple(choices.values()), referred)

    def branches_of(self, conjunction: Conjunction) -> list[Conjunction]:
        """Those of its first choice, each with all the rest of it."""
        rest = conjunction._replace(choices=conjunction.choices[1:])
        return [self.gather([branch], rest) for branch in conjunction.choices[0].branches]

    def count(self, parts: int) -> None:
        self._parts += parts
        if self._parts > limits.PARTS:
            raise ValueError(
                f"it has more than {limits.PARTS:,} subschemas and enum values, "
                "counted as often as allOf, anyOf and oneOf repeat them"
            )

    def pass_over(self, problem: str) -> None:
        if not self.lenient:
            raise ValueError(problem)

    def _branches(self, schema: Schema, keyword: str) -> list[Any] | None:
        if keyword not in schema:
            return None
        if isinstance(branches := schema[keyword], list) and all(map(is_schema, branches)):
            return branches
        self.pass_over(f"{keyword} cannot be {quote(branches)}")
        return None

    def _member(self, schema: Any) -> Schema:
        if schema is False or allows_all(schema.get("not")):  # Zod writes "never" as {"not": {}}
            return _NOTHING
        if id(schema) not in self._members:
            member = {}
            for keyword, value in schema.items():
                if keyword in ENFORCED and not ENFORCED[keyword][1](value):
                    self.pass_over(f"{keyword} cannot be {quote(value)}")
                elif keyword in RESTRICTING or keyword in ("then", "else", "minContains", "maxContains"):
                    member[keyword] = value
            match schema:
                # Pydantic leaves a tag with a default out of `required`, and yet cannot read the union without it.
                case {"discriminator": {"propertyName": str(tag)}} if "oneOf" in schema or "anyOf" in schema:
                    member["required"] = [*member.get("required", ()), tag]
            self._members[id(schema)] = schema, member
        return self._members[id(schema)][1]
