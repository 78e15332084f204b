"""A JSON schema as the text that a config keeps."""

import json
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from relume.types.errors import ConfigError
from relume.types.settings import brief, require

SCHEMA_LEVELS = 200  # Python's json module recurses on the caller's stack, which may be small
_STRING_OR_BRACKET = re.compile(r'"(?:\\.|[^"\\])*+"?|[][{}]')
_LEVEL_CHANGES = {"[": 1, "{": 1, "]": -1, "}": -1}


def is_too_deep(schema: str | Mapping[str, Any]) -> bool:
    if isinstance(schema, str):
        changes = (_LEVEL_CHANGES.get(match[0], 0) for match in _STRING_OR_BRACKET.finditer(schema))
        return any(level > SCHEMA_LEVELS for level in accumulate(changes))
    level: list[Any] = [schema]
    for _ in range(SCHEMA_LEVELS):
        children = (child for each in level for child in (each.values() if isinstance(each, Mapping) else each))
        level = list({id(child): child for child in children if isinstance(child, dict | list | tuple)}.values())
        if not level:
            return False
    return True


def schema_text(name: str, value: Any) -> str:
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    require(
        isinstance(value, str | Mapping), f"{name} must be JSON text, a dict or a Pydantic model, not {brief(value)}"
    )
    require(not is_too_deep(value), f"{name} is nested more than {SCHEMA_LEVELS} levels deep; use $ref")
    try:
        text = value if isinstance(value, str) else json.dumps(dict(value), allow_nan=False)
        schema = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not valid JSON: {error}") from None
    require(isinstance(schema, dict | bool), f"{name} must hold a JSON object, not {brief(schema)}")
    return text
