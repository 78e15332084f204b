"""Tools, and calls of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Schema = dict[str, Any]


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class Tool(NamedTuple):
    name: str
    parameters: Schema
    strict: bool = False  # whether its schema must be enforced in full


@dataclass(frozen=True)
class ToolUse:
    """Which calls an answer may make."""

    tools: Sequence[Tool] = ()
    required: bool = False
    parallel: bool = True

    @property
    def needs_grammar(self) -> bool:
        return bool(self.tools) and (self.required or not self.parallel or any(tool.strict for tool in self.tools))
