"""Whether the branches of a `oneOf` exclude each other, so that a grammar may treat it as `anyOf`."""

from itertools import permutations
from typing import Any

from relume.sampling.structure.conjunctions import Conjunction, Gatherer
from relume.sampling.structure.keywords import Schema, listed_values, shared_types, type_of
from relume.sampling.structure.members import closed_names, property_schemas, required_names


class _Values:
    """The types of a value, and the scalars that it is one of, if those are listed."""

    def __init__(self, members: tuple[Schema, ...]) -> None:
        self.types, listed = shared_types(members), listed_values(members)
        self.scalars: set[tuple[str, Any]] | None = None
        if listed is not None:
            self.types &= set(map(type_of, listed))
            if not self.types & {"array", "object"}:
                self.scalars = {(type_of(value), value) for value in listed if type_of(value) in self.types}

    def excludes(self, other: "_Values") -> bool:
        if self.scalars is not None and other.scalars is not None:
            return self.scalars.isdisjoint(other.scalars)
        return self.types.isdisjoint(other.types)


class _Branch:
    def __init__(self, branch: Conjunction, gatherer: Gatherer, closing: bool) -> None:
        members = branch.members
        self.values, self.required = _Values(members), set(required_names(members))
        self.names = closed_names(members) if closing and not branch.choices else None
        self.properties = {
            name: _Values(gatherer.gather(property_schemas(members, name)).members) for name in self.required
        }

    def never_writes_one_of(self, other: "_Branch") -> bool:
        if self.values.excludes(other.values):
            return True
        if self.values.types & other.values.types != {"object"}:
            return False
        if self.names is not None and other.required.difference(self.names):
            return True
        return any(self.properties[name].excludes(other.properties[name]) for name in self.required & other.required)


def are_exclusive(branches: list[Conjunction], gatherer: Gatherer, closing: bool) -> bool:
    """False if in doubt."""
    known = [_Branch(branch, gatherer, closing) for branch in branches]
    if _all_differ([each.values for each in known]):  # an enum whose values have titles
        return True
    if all(each.values.types == {"object"} for each in known):
        for name in set.intersection(*(each.required for each in known)):
            if _all_differ([each.properties[name] for each in known]):  # a union with a discriminator
                return True
    gatherer.count(len(known) ** 2)
    return all(one.never_writes_one_of(other) for one, other in permutations(known, 2))


def _all_differ(values: list[_Values]) -> bool:
    listed = [each.scalars for each in values if each.scalars is not None]
    return len(listed) == len(values) and sum(map(len, listed)) == len(set().union(*listed))
