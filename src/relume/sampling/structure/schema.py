"""A JSON schema as its writer means it, in the few keywords that llguidance is good at.

Whatever the new schema allows, the old one does. An object can be closed only when all its properties are known, so
`allOf`, and whatever stands beside `$ref` or `anyOf`, is merged here first.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from relume.sampling.structure import limits
from relume.sampling.structure.conjunctions import Conjunction, Gatherer
from relume.sampling.structure.exclusion import are_exclusive
from relume.sampling.structure.finite import finite_references, has_value
from relume.sampling.structure.keywords import (
    ENFORCED,
    TYPES,
    UNENFORCED,
    Schema,
    allows_all,
    listed_values,
    quote,
    shared_types,
)
from relume.sampling.structure.members import (
    closed_names,
    item_schemas,
    listed_names,
    property_schemas,
    required_names,
)
from relume.sampling.structure.scalars import can_match, scalar_keywords

_INLINE_DEPTH = 24  # deeper schemas go to `$defs`, since llguidance reads JSON of 128 levels at most
_PROPERTY_KEYWORDS = {"properties", "patternProperties", "additionalProperties"}
_KEY_PATTERNS = {  # llguidance has formats only for values
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "date": "^[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)$",
}


def rewrite_schema(schema: Any, lenient: bool = False, coerce_one_of: bool = False) -> Schema:
    """What cannot be enforced is a ValueError, unless `lenient`. With `coerce_one_of`, any oneOf is taken as anyOf."""
    return _Rewriter(schema, lenient, lenient or coerce_one_of).run()


class _Rewriter:
    def __init__(self, root: Any, lenient: bool, coerce_one_of: bool) -> None:
        self._root, self._gatherer, self._coerce_one_of = root, Gatherer(root, lenient), coerce_one_of
        self._references: dict[tuple[tuple[int, ...], bool], Schema] = {}
        self._waiting: list[tuple[str, Conjunction, bool]] = []

    def run(self) -> Schema:
        root = self._write(self._gatherer.gather([self._root]), True, 0)
        definitions = {}
        while self._waiting:
            name, conjunction, closing = self._waiting.pop()
            definitions[name] = self._write(conjunction, closing, 0)
        finite = finite_references({_reference(name): schema for name, schema in definitions.items()})
        if not has_value(root, finite.__contains__):
            raise ValueError("no value satisfies it, or only one that is nested without end")
        for reference in self._references.values():
            if reference["$ref"] not in finite:
                reference.clear()
                reference["enum"] = []
        kept = {name: schema for name, schema in definitions.items() if _reference(name) in finite}
        return ({} if root is True else root) | {"$defs": kept}

    def _child(self, schemas: Iterable[Any], closing: bool, depth: int) -> Any:
        return self._place(self._gatherer.gather(schemas), closing, depth)

    def _place(self, conjunction: Conjunction, closing: bool, depth: int) -> Any:
        """Its schema, or a reference to it."""
        if not conjunction.key:
            return True
        if not conjunction.referred and depth < _INLINE_DEPTH:
            return self._write(conjunction, closing, depth + 1)
        if (key := (conjunction.key, closing)) not in self._references:
            name = str(len(self._references))
            self._references[key] = {"$ref": _reference(name)}
            self._waiting.append((name, conjunction, closing))
        return self._references[key]

    def _write(self, conjunction: Conjunction, closing: bool, depth: int) -> Any:
        members = conjunction.members
        if not (types := shared_types(members)):
            return False
        if conjunction.choices:
            return self._choice(conjunction, closing, depth)
        self._check_unenforced(members, types)
        if (listed := listed_values(members)) is not None:
            self._gatherer.count(len(listed))
            closing = False
        parts = self._scalars(members, types)
        if "array" in types:
            parts[0] |= self._array(members, closing, depth)
        if "object" in types:
            first, *more = self._objects(members, closing, depth)
            parts = [parts[0] | first, *parts[1:], *more]
        if len(types) < len(TYPES):
            names = [name for name in TYPES if name in types and (name != "integer" or "number" not in types)]
            parts = [{"type": names} | part for part in parts]
        return {"allOf": parts} if len(parts) > 1 else parts[0] or True

    def _choice(self, conjunction: Conjunction, closing: bool, depth: int) -> Schema:
        choice, branches = conjunction.choices[0], self._gatherer.branches_of(conjunction)
        if choice.exclusive and not self._coerce_one_of and not are_exclusive(branches, self._gatherer, closing):
            raise ValueError("oneOf can be enforced only if its branches differ in a type or a constant; use anyOf")
        return {"anyOf": [self._place(branch, closing, depth) for branch in branches]}

    def _check_unenforced(self, members: Sequence[Schema], types: set[str]) -> None:
        for member in members:
            for keyword, (kind, forbids_nothing) in UNENFORCED.items():
                if keyword in member and kind in (None, *types) and not forbids_nothing(member[keyword], member):
                    self._gatherer.pass_over(f"the keyword {keyword} cannot be enforced; leave it out")

    def _scalars(self, members: Sequence[Schema], types: set[str]) -> list[Schema]:
        """A keyword that comes again begins another schema, and llguidance intersects them."""
        parts: list[Schema] = [{}]
        for member in members:
            applying = {
                name: member[name] for name in member if name in ENFORCED and ENFORCED[name][0] in (None, *types)
            }
            for keyword, value in scalar_keywords(applying, self._gatherer.lenient):
                if keyword in parts[-1]:
                    parts.append({})
                parts[-1][keyword] = value
        if self._gatherer.lenient:  # each may be fine alone, and yet too much together
            for kind, hard in (("string", "pattern"), ("string", "format"), ("number", "multipleOf")):
                if any(hard in part for part in parts) and not can_match({"allOf": parts}, kind):
                    parts = [{name: part[name] for name in part if name != hard} for part in parts]
        return parts

    def _array(self, members: Sequence[Schema], closing: bool, depth: int) -> Schema:
        layouts = [item_schemas(member) for member in members]
        prefix = [
            self._child([first[index] if index < len(first) else rest for first, rest in layouts], closing, depth)
            for index in range(max((len(first) for first, _ in layouts), default=0))
        ]
        items = self._child([rest for _, rest in layouts], closing, depth)
        return ({"prefixItems": prefix} if prefix else {}) | ({} if items is True else {"items": items})

    def _objects(self, members: Sequence[Schema], closing: bool, depth: int) -> list[Schema]:
        members = [self._spelt_out(member, members) for member in members]
        describing = [member for member in members if member.keys() & _PROPERTY_KEYWORDS]
        if len(describing) > 1 and any(member.get("patternProperties") for member in describing):
            return [self._object([member], False, depth) for member in members]  # only llguidance can match patterns
        return [self._object(members, closing, depth)]

    def _object(self, members: Sequence[Schema], closing: bool, depth: int) -> Schema:
        closed = closed_names(members) if closing else None
        names, required = closed or listed_names(members), required_names(members)
        patterns = {
            pattern: each for member in members for pattern, each in member.get("patternProperties", {}).items()
        }
        _check_properties(names, required, len(patterns))
        properties = {name: self._child(property_schemas(members, name), closing, depth) for name in names}
        others = [member["additionalProperties"] for member in members if "additionalProperties" in member]
        if (
            patterns
            and self._gatherer.lenient
            and not can_match({"patternProperties": dict.fromkeys(patterns, True)}, "object")
        ):
            patterns, others = {}, []
        elif closed is not None or (patterns and closing and not others and set(required) <= set(names)):
            others = [False]
        written = {
            "properties": properties,
            "required": required,
            "patternProperties": {pattern: self._child([each], closing, depth) for pattern, each in patterns.items()},
        }
        result: Schema = {keyword: value for keyword, value in written.items() if value}
        if (additional := self._child(others, closing, depth)) is not True:
            result["additionalProperties"] = additional
        return result

    def _spelt_out(self, member: Schema, members: Sequence[Schema]) -> Schema:
        """With `unevaluatedProperties` and `propertyNames` said by the keywords that llguidance knows."""
        if "unevaluatedProperties" in member and "additionalProperties" not in member:
            unevaluated = member["unevaluatedProperties"]
            shared = any(other is not member and other.keys() & _PROPERTY_KEYWORDS for other in members)
            if shared and not allows_all(unevaluated):
                self._gatherer.pass_over("unevaluatedProperties cannot be enforced across several schemas")
                return member
            member = member | {"additionalProperties": unevaluated}
        return self._with_names(member) if "propertyNames" in member else member

    def _with_names(self, member: Schema) -> Schema:
        """Pydantic and Zod write `propertyNames` for the keys of a mapping."""
        names = self._gatherer.gather([member["propertyNames"]])
        rules = [rule for each in names.members for rule in scalar_keywords(each, self._gatherer.lenient)]
        rules = [(keyword, value) for keyword, value in rules if (keyword, value) != ("minLength", 0)]
        match rules:
            case [("format", name)] if name in _KEY_PATTERNS:
                rules = [("pattern", _KEY_PATTERNS[name])]
            case [("format", "uuid"), ("pattern", pattern)]:  # Zod spells the format out
                rules = [("pattern", pattern)]
        keywords, values = dict(rules), member.get("additionalProperties", True)
        unenforced = any(each.keys() & UNENFORCED.keys() for each in names.members)
        if "string" in shared_types(names.members) and not (names.choices or unenforced):
            if not rules:
                return member
            if len(keywords) == len(rules) and not (member.get("properties") or member.get("patternProperties")):
                closed = member | {"additionalProperties": False}
                if keywords.keys() in ({"enum"}, {"const"}):
                    listed = [name for name in listed_values([keywords]) or () if isinstance(name, str)]
                    return closed | {"properties": dict.fromkeys(listed, values)}
                if keywords.keys() == {"pattern"}:
                    return closed | {"patternProperties": {keywords["pattern"]: values}}
                if keywords.keys() <= {"minLength", "maxLength"}:
                    lengths = f"{keywords.get('minLength', 0)},{keywords.get('maxLength', '')}"
                    return closed | {"patternProperties": {rf"^[\s\S]{{{lengths}}}$": values}}
        self._gatherer.pass_over(f"propertyNames cannot be enforced as {quote(member['propertyNames'])}")
        return member


def _reference(name: str) -> str:
    return f"#/$defs/{name}"


def _check_properties(names: list[str], required: list[str], patterns: int) -> None:
    for kind, count, most in (
        ("optional properties", len(set(names).difference(required)), limits.OPTIONAL_PROPERTIES),
        ("properties", len({*names, *required}), limits.PROPERTIES),
        ("patternProperties", patterns, limits.PATTERN_PROPERTIES),
    ):
        if count > most:
            raise ValueError(f"an object has {count:,} {kind}, but the limit is {most:,}")
