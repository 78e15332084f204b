"""Mends a tool's definition where it is valid, but gpt-oss's template would fail on it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from relume.prompts.contents import as_json
from relume.prompts.message_forms import function_of, with_function
from relume.prompts.template_probes import try_rendering
from relume.text.chat_template import as_plain_data

Tool = dict[str, Any]


def _described(tool: Tool) -> Tool:
    return tool if function_of(tool).get("description") is not None else with_function(tool, description="")


def _with_defaults_as_text(value: Any) -> Any:
    """Those of a choice, which the template adds to a string."""
    if isinstance(value, list):
        return [*map(_with_defaults_as_text, value)]
    if not isinstance(value, dict):
        return value
    mended = {key: _with_defaults_as_text(item) for key, item in value.items()}
    is_choice = isinstance(value.get("enum", value.get("oneOf")), list)
    if is_choice and not isinstance(value.get("default", ""), str):
        mended["default"] = as_json(value["default"])
    return mended


_CHOICE = {"type": "object", "properties": {"x": {"type": "integer", "description": "Any.", "enum": [1], "default": 1}}}
# Each with a function that needs it.
_REPAIRS: dict[Callable[[Tool], Tool], dict[str, Any]] = {
    _described: {"name": "probe", "parameters": {"type": "object", "properties": {}}},
    _with_defaults_as_text: {"name": "probe", "description": "Does it.", "parameters": _CHOICE},
}


def tools_for(template: str, tools: list[Tool]) -> list[Tool]:
    for repair in _REPAIRS:
        if tools and _needs(repair, template):
            tools = [*map(repair, as_plain_data(tools))]
    return tools


@lru_cache(maxsize=64)
def _needs(repair: Callable[[Tool], Tool], template: str) -> bool:
    chat, tool = [{"role": "user", "content": "Go."}], {"type": "function", "function": _REPAIRS[repair]}
    return not try_rendering(template, chat, [tool]) and bool(try_rendering(template, chat, [repair(tool)]))
