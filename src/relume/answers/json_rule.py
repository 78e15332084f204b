"""A JSON schema as a rule of a grammar."""

import json
from collections.abc import Sequence
from typing import Any

from relume.answers.tools import Schema
from relume.sampling.structure.keywords import COMBINING, RESTRICTING
from relume.sampling.structure.references import References

_KEPT = RESTRICTING | COMBINING | {"then", "else", "minContains", "maxContains"}
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependencies", "dependentSchemas")
_DATA = ("const", "enum", "dependentRequired")


def json_rule(schema: Schema, strict: bool = True) -> str:
    """Unless `strict`, keywords that no grammar can enforce are passed over. The layout is not the client's to set."""
    return f"%json {json.dumps(schema | {'x-guidance': {'lenient': not strict}})}"


def standalone(parts: Sequence[Any], references: References) -> Schema:
    """One schema that means all these parts of a larger one, with just the definitions that they need."""
    names: dict[int, str] = {}
    waiting: list[Any] = []

    def copy(node: Any) -> Any:
        if isinstance(node, list):
            return [copy(item) for item in node]
        if not isinstance(node, dict):
            return node
        result: Schema = {}
        for keyword in filter(_KEPT.__contains__, node):
            value = node[keyword]
            if keyword == "$ref" and (target := references.target(node)) is not None:
                if id(target) not in names:
                    names[id(target)] = f"part{len(names)}"
                    waiting.append(target)
                result[keyword] = f"#/$defs/{names[id(target)]}"
            elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
                result[keyword] = {name: copy(each) for name, each in value.items()}
            else:
                result[keyword] = value if keyword in _DATA else copy(value)
        return result

    whole, definitions = [copy(part) for part in parts] or [True], {}
    while waiting:
        target = waiting.pop()
        definitions[names[id(target)]] = copy(target)
    return {"allOf": whole, "$defs": definitions}
