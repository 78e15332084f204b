"""What an answer must look like: a JSON schema, a regular expression or a grammar."""

import json
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, ClassVar, NoReturn

from relume.types.errors import ConfigError
from relume.types.settings import Check, Settings, brief, require

_SCHEMA_LEVELS = 200  # Python's json module recurses on the caller's stack, which may be small
_STRING_OR_BRACKET = re.compile(r'"(?:\\.|[^"\\])*+"?|[][{}]')
_LEVEL_CHANGES = {"[": 1, "{": 1, "]": -1, "}": -1}


def _is_too_deep(schema: str | Mapping[str, Any]) -> bool:
    if isinstance(schema, str):
        changes = (_LEVEL_CHANGES.get(match[0], 0) for match in _STRING_OR_BRACKET.finditer(schema))
        return any(level > _SCHEMA_LEVELS for level in accumulate(changes))
    level: list[Any] = [schema]
    for _ in range(_SCHEMA_LEVELS):
        children = (child for each in level for child in (each.values() if isinstance(each, Mapping) else each))
        level = list({id(child): child for child in children if isinstance(child, dict | list | tuple)}.values())
        if not level:
            return False
    return True


def _text(name: str, value: Any) -> str | None:
    require(value is None or isinstance(value, str), f"{name} must be a string, not {brief(value)}")
    return None if value is None else str(value)


def _schema_text(name: str, value: Any) -> str | None:
    if value is None:
        return None
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    require(
        isinstance(value, str | Mapping), f"{name} must be JSON text, a dict or a Pydantic model, not {brief(value)}"
    )
    require(not _is_too_deep(value), f"{name} is nested more than {_SCHEMA_LEVELS} levels deep; use $ref")
    try:
        text = value if isinstance(value, str) else json.dumps(dict(value), allow_nan=False)
        schema = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not valid JSON: {error}") from None
    require(isinstance(schema, dict | bool), f"{name} must hold a JSON object, not {brief(schema)}")
    return text


class _NoGrammarParts(type):
    """In openvino_genai, compound grammars and structural tags are built from nested classes, such as `Regex`."""

    def __getattr__(cls, name: str) -> NoReturn:
        reason = "is not supported: set json_schema, regex or grammar" if name[:1].isupper() else "does not exist"
        raise AttributeError(f"{cls.__name__}.{name} {reason}")


class StructuredOutputConfig(Settings, metaclass=_NoGrammarParts):
    """Set exactly one field. A schema may be given as text, a dict or a Pydantic model, and is kept as text."""

    json_schema: str | None = None
    regex: str | None = None
    grammar: str | None = None  # EBNF with a rule named `root`
    structural_tags_config: None = None
    compound_grammar: None = None

    _checks: ClassVar[Mapping[str, Check]] = {"json_schema": _schema_text, "regex": _text, "grammar": _text}
    _unsupported: ClassVar[Mapping[str, str]] = {
        "structural_tags_config": "structural tags",
        "compound_grammar": "compound grammars",
    }

    def validate(self) -> None:
        given = self.changed_fields()
        require(
            len(given) == 1,
            f"set exactly one of json_schema, regex and grammar, not {' and '.join(given) or 'none'}",
        )
