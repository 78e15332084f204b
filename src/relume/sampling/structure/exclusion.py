"""Whether the branches of a `oneOf` exclude each other, so that a grammar may treat it as `anyOf`."""

from collections.abc import Iterator
from itertools import permutations
from typing import Any

from relume.sampling.structure.conjunctions import Conjunction, Gatherer
from relume.sampling.structure.keywords import Schema, listed_values, shared_types, type_of
from relume.sampling.structure.members import closed_names, property_schemas, required_names


class _Values:
    """The types of a value, and the scalars that it is one of, if those are listed."""

    def __init__(self, members: tuple[Schema, ...]) -> None:
        self.types = shared_types(members)
        self.scalars: set[tuple[str, Any]] | None = None
        for member in members:
            if (listed := listed_values([member])) is not None:
                self.types &= set(map(type_of, listed))
                if not self.types & {"array", "object"}:
                    scalars = {(type_of(value), value) for value in listed if type_of(value) in self.types}
                    self.scalars = scalars if self.scalars is None else scalars & self.scalars

    def excludes(self, other: "_Values") -> bool:
        if self.scalars is not None and other.scalars is not None:
            return self.scalars.isdisjoint(other.scalars)
        return self.types.isdisjoint(other.types)


class _Case:
    """A branch, with one way through the choices within it."""

    def __init__(self, branch: int, members: tuple[Schema, ...], gatherer: Gatherer, closing: bool) -> None:
        self.branch, self.values, self.required = branch, _Values(members), set(required_names(members))
        self._members, self._gatherer = members, gatherer
        self._written_names = closed_names(members) if closing else None
        self._properties: dict[str, _Values] = {}

    def values_of(self, name: str) -> _Values:
        if name not in self._properties:
            self._properties[name] = _Values(self._gatherer.gather(property_schemas(self._members, name)).members)
        return self._properties[name]

    def never_writes_one_of(self, other: "_Case") -> bool:
        if self.values.excludes(other.values):
            return True
        if self.values.types & other.values.types != {"object"}:
            return False
        if self._written_names is not None and other.required.difference(self._written_names):
            return True
        return any(self.values_of(name).excludes(other.values_of(name)) for name in self.required | other.required)


def are_exclusive(branches: list[Conjunction], gatherer: Gatherer, closing: bool) -> bool:
    """False if in doubt."""
    cases = [
        _Case(number, members, gatherer, closing)
        for number, branch in enumerate(branches)
        for members in _ways(branch, gatherer)
    ]
    if _all_differ([case.values for case in cases]):  # an enum whose values have titles
        return True
    if all(case.values.types == {"object"} for case in cases):
        for name in set.intersection(*(case.required for case in cases)):
            if _all_differ([case.values_of(name) for case in cases]):  # a union with a discriminator
                return True
    gatherer.count(len(cases) ** 2)
    return all(one.never_writes_one_of(other) for one, other in permutations(cases, 2) if one.branch != other.branch)


def _ways(branch: Conjunction, gatherer: Gatherer) -> Iterator[tuple[Schema, ...]]:
    waiting, seen = [branch], set()
    while waiting:
        if (conjunction := waiting.pop()).key not in seen:
            seen.add(conjunction.key)
            if conjunction.choices:
                waiting += gatherer.branches_of(conjunction)
            else:
                yield conjunction.members


def _all_differ(values: list[_Values]) -> bool:
    listed = [each.scalars for each in values if each.scalars is not None]
    return len(listed) == len(values) and sum(map(len, listed)) == len(set().union(*listed))
