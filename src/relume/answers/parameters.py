"""What a tool's schema says of each value, through `$ref`, `allOf` and unions, for the formats that are not JSON."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from relume.answers.literals import CONSTANTS, value_of
from relume.answers.scanner import NoCallError
from relume.answers.tools import Schema
from relume.sampling.structure.conjunctions import Conjunction, Gatherer
from relume.sampling.structure.keywords import TYPES, listed_values, shared_types, type_of
from relume.sampling.structure.members import listed_names, property_schemas

Alternative = tuple[Schema, ...]  # schemas that all apply, none of them a union or a reference


def alternatives(gatherer: Gatherer, schemas: Iterable[Any]) -> list[Alternative]:
    """The ways in which a value can satisfy all the schemas. Raises ValueError if the gatherer's limit is passed."""
    waiting: list[Conjunction] = [gatherer.gather(schemas)]
    found, seen = [], set()
    while waiting:
        if (conjunction := waiting.pop()).key in seen:  # a union may refer to itself
            continue
        seen.add(conjunction.key)
        if conjunction.choices:
            waiting += reversed(gatherer.branches_of(conjunction))
        elif shared_types(conjunction.members):
            found.append(conjunction.members)
    return found


def types_of(alternative: Alternative) -> set[str]:
    listed, types = listed_values(alternative), shared_types(alternative)
    return types if listed is None else types & set(map(type_of, listed))


class Parameters:
    """Those of one tool. A schema that makes no sense, or is too large, says nothing."""

    def __init__(self, schema: Schema) -> None:
        self._gatherer = Gatherer(schema, lenient=True)
        self._objects: list[Alternative] = []
        with suppress(ValueError):
            self._objects = alternatives(self._gatherer, [schema])
        self.names = {name for each in self._objects for name in listed_names(each)}

    def typed(self, name: str, text: str) -> Any:
        """The value that a bare text stands for. One that fits no type is left to the caller, as a string."""
        options = self._alternatives(name)
        types = set[str]().union(*map(types_of, options)) or set(TYPES)
        if types == {"string"} or any(text in (listed_values(each) or ()) for each in options):
            return text
        try:
            if all("string" not in types_of(each) or listed_values(each) for each in options) and options:
                value = value_of(text)
            else:  # any text would do, so only the exact spelling of another type counts as that
                value = CONSTANTS[text] if text in CONSTANTS else json.loads(text)
                if type_of(value) not in types - {"string"} or (_is_number(value) and json.dumps(value) != text):
                    return text
            json.dumps(value, allow_nan=False)
        except (NoCallError, ValueError, RecursionError):
            return text
        return value

    def _alternatives(self, name: str) -> list[Alternative]:
        naming = [each for each in self._objects if name in listed_names(each)] or self._objects
        try:
            return [option for each in naming for option in alternatives(self._gatherer, property_schemas(each, name))]
        except ValueError:
            return []


def _is_number(value: Any) -> bool:
    return type_of(value) in ("integer", "number")
