"""What each keyword of JSON Schema is to a grammar. One that is not named here only annotates."""

import json
from collections.abc import Callable, Iterable
from typing import Any

Schema = dict[str, Any]

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")  # llguidance's
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


def is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value % 1 == 0


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _list_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _is_schema_map(value: Any) -> bool:
    return isinstance(value, dict) and all(map(is_schema, value.values()))


# Those that can be enforced: the type that each restricts, or None for all, and whether a value is well formed.
ENFORCED: dict[str, tuple[str | None, Callable[[Any], bool]]] = {
    "type": (None, lambda value: value in TYPES or _list_of(TYPES.__contains__)(value)),
    "const": (None, lambda value: True),
    "enum": (None, lambda value: isinstance(value, list)),
    **dict.fromkeys(("minimum", "maximum"), ("integer", _is_number)),
    **dict.fromkeys(
        ("exclusiveMinimum", "exclusiveMaximum"), ("integer", lambda value: isinstance(value, int | float))
    ),
    "multipleOf": ("integer", lambda value: _is_number(value) and value > 0),
    **dict.fromkeys(("minLength", "maxLength"), ("string", _is_count)),
    **dict.fromkeys(("pattern", "format"), ("string", _is_text)),
    **dict.fromkeys(("minItems", "maxItems"), ("array", _is_count)),
    "prefixItems": ("array", _list_of(is_schema)),
    "items": ("array", lambda value: is_schema(value) or _list_of(is_schema)(value)),
    "additionalItems": ("array", is_schema),
    **dict.fromkeys(("minProperties", "maxProperties"), ("object", _is_count)),
    **dict.fromkeys(("properties", "patternProperties"), ("object", _is_schema_map)),
    **dict.fromkeys(("additionalProperties", "unevaluatedProperties", "propertyNames"), ("object", is_schema)),
    "required": ("object", _list_of(_is_text)),
}


def _no_dependencies(value: Any, schema: Schema) -> bool:
    return isinstance(value, dict) and all(each == [] or allows_all(each) for each in value.values())


# The others: the type that each restricts, and whether it forbids nothing with this value in this schema.
UNENFORCED: dict[str, tuple[str | None, Callable[[Any, Schema], bool]]] = {
    "not": (None, lambda value, schema: value is False),
    "if": (None, lambda value, schema: all(allows_all(schema.get(name, True)) for name in ("then", "else"))),
    **dict.fromkeys(("$dynamicRef", "$recursiveRef"), (None, lambda value, schema: False)),
    "uniqueItems": ("array", lambda value, schema: not value or schema.get("maxItems") in (0, 1)),
    "contains": ("array", lambda value, schema: schema.get("minContains") == 0 and "maxContains" not in schema),
    "unevaluatedItems": ("array", lambda value, schema: allows_all(value) or is_schema(schema.get("items"))),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ("object", _no_dependencies)),
}

RESTRICTING = ENFORCED.keys() | UNENFORCED.keys()
COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}


def allows_all(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and not any(map((RESTRICTING | COMBINING).__contains__, schema)))


def shared_types(schemas: Iterable[Schema]) -> set[str]:
    """Those that all of them allow. "number" stands for the fractions, so it comes with "integer"."""
    shared = set(TYPES)
    for schema in schemas:
        if ENFORCED["type"][1](named := schema.get("type")):
            names = {named} if isinstance(named, str) else set(schema["type"])
            shared &= names | {"integer"} if "number" in names else names
    return shared


def listed_values(schemas: Iterable[Schema]) -> list[Any] | None:
    """The first `const` or `enum` among them."""
    for schema in schemas:
        if "const" in schema:
            return [schema["const"]]
        if isinstance(values := schema.get("enum"), list):
            return values
    return None


def type_of(value: Any) -> str:
    if _is_number(value):
        return "number" if value % 1 else "integer"
    return {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}[type(value)]


def quote(value: Any) -> str:
    """For a message."""
    return text if len(text := json.dumps(value)) <= 80 else f"{text[:77]}..."
