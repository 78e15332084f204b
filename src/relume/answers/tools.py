"""Tools, and calls of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from relume.types.errors import InputError

Schema = dict[str, Any]


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class Tool(NamedTuple):
    name: str
    parameters: Schema
    strict: bool = False  # whether its schema must be enforced in full

    @property
    def arguments_schema(self) -> Schema:
        """What a grammar holds its arguments to."""
        schema = {"type": "object", **(self.parameters or {"properties": {}, "additionalProperties": False})}
        if schema["type"] != "object":  # what the grammar enforced would not parse as a call
            raise InputError(f'the parameters of {self.name} must be a schema of type "object"')
        return schema


@dataclass(frozen=True)
class ToolUse:
    """Which calls an answer may make."""

    tools: Sequence[Tool] = ()
    required: bool = False
    parallel: bool = True

    @property
    def needs_grammar(self) -> bool:
        return bool(self.tools) and (self.required or not self.parallel or any(tool.strict for tool in self.tools))
