"""What the formats share whose arguments are not one JSON object."""

from collections.abc import Callable

from relume.answers.argument_rules import ArgumentRules
from relume.answers.formats.base import Spelling
from relume.answers.tools import Tool, ToolUse
from relume.types.errors import InputError


def call_rules(
    use: ToolUse, spell: Spelling, make_rules: Callable[[Tool, str, Spelling], ArgumentRules], head: str, tail: str
) -> dict[str, str]:
    """Among them `call`: the tool's name, `head`, the arguments and `tail`. Those two are expressions."""
    rules: dict[str, str] = {}
    calls = []
    for index, tool in enumerate(use.tools):
        writer = make_rules(tool, f"tool{index}", spell)
        try:
            calls.append(f"{spell(tool.name)} {head} {writer.arguments()} {tail}")
        except RecursionError:
            raise InputError(f"the parameters of {tool.name} are nested too deeply") from None
        except ValueError as error:
            raise InputError(f"the parameters of {tool.name} cannot be used: {error}") from None
        rules |= writer.rules
    return rules | {"call": " | ".join(calls)}
