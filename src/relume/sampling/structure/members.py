"""What several schemas for one object or array say of its properties or items."""

from collections.abc import Sequence
from typing import Any

from relume.sampling.structure.keywords import Schema, listed_values


def required_names(members: Sequence[Schema]) -> list[str]:
    return list(dict.fromkeys(name for member in members for name in member.get("required", ())))


def listed_names(members: Sequence[Schema]) -> list[str]:
    return list(dict.fromkeys(name for member in members for name in member.get("properties", ())))


def closed_names(members: Sequence[Schema]) -> list[str] | None:
    """All the properties that are written, if they are listed and nothing in the schema asks for others."""
    if not any("properties" in member for member in members) or listed_values(members) is not None:
        return None
    for member in members:
        others = (member.get(keyword, False) for keyword in ("additionalProperties", "unevaluatedProperties"))
        if member.get("patternProperties") or any(schema is not False for schema in others):
            return None
    names = list(dict.fromkeys(listed_names(members) + required_names(members)))
    return names if all(member.get("minProperties", 0) <= len(names) for member in members) else None


def property_schemas(members: Sequence[Schema], name: str) -> list[Any]:
    """Without `patternProperties`, which llguidance applies."""
    schemas = []
    for member in members:
        if name in member.get("properties", ()):
            schemas.append(member["properties"][name])
        elif "additionalProperties" in member and not member.get("patternProperties"):
            schemas.append(member["additionalProperties"])
    return schemas


def item_schemas(member: Schema) -> tuple[list[Any], Any]:
    """Those of the first items, and that of the rest."""
    items = member.get("items", True)
    if isinstance(items, list):  # before draft 2020-12
        return items, member.get("additionalItems", True)
    return member.get("prefixItems", []), items
