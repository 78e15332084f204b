"""What an answer must look like: a JSON schema, a regular expression or a grammar."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

from relume.types.errors import ConfigError
from relume.types.settings import Check, Settings, brief, require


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
