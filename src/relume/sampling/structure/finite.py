"""Which parts of a rewritten schema have a value. An object that requires itself has none, and could never end."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from relume.sampling.structure.keywords import TYPES


def finite_references(targets: dict[str, Any]) -> set[str]:
    finite: set[str] = set()
    held_up: defaultdict[str, set[str]] = defaultdict(set)  # by a reference: those to look at again if it is finite
    waiting = list(targets)

    def is_finite(needed: str) -> bool:
        held_up[needed].add(reference)
        return needed in finite

    while waiting:
        if (reference := waiting.pop()) not in finite and has_value(targets[reference], is_finite):
            finite.add(reference)
            waiting += held_up.pop(reference, ())
    return finite


def has_value(schema: Any, is_finite: Callable[[str], bool]) -> bool:
    """True if in doubt."""
    if isinstance(schema, bool):
        return schema
    if "$ref" in schema:
        return is_finite(schema["$ref"])
    if "anyOf" in schema:
        return any(has_value(branch, is_finite) for branch in schema["anyOf"])
    if "allOf" in schema:
        return all(has_value(part, is_finite) for part in schema["allOf"])
    properties, prefix, count = schema.get("properties", {}), schema.get("prefixItems", []), schema.get("minItems", 0)
    needed = {
        "object": [properties.get(name, True) for name in schema.get("required", ())],
        "array": [*prefix, schema.get("items", True)][:count],
    }
    return any(all(has_value(each, is_finite) for each in needed.get(kind, ())) for kind in schema.get("type", TYPES))
