"""From Anthropic's tools and tool_choice to the core's."""

from typing import Any

from relume.answers.tools import Tool, ToolUse
from relume.server.apis.anthropic.schemas import AnthropicTool, ClientTool, CountRequest
from relume.server.chat import choose_tools
from relume.server.errors import ApiError

_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


def tool_use(body: CountRequest, ignored: list[str]) -> ToolUse:
    """`ignored` is given the types of Anthropic's own tools, which the model is not shown."""
    choice, lacking = body.tool_choice, [each for each in body.tools if isinstance(each, AnthropicTool)]
    tools = [Tool(each.name, each.input_schema, each.strict) for each in body.tools if isinstance(each, ClientTool)]
    ignored += dict.fromkeys(f"tools[].{each.type}" for each in lacking)
    if (choice.type == "tool") != (choice.name is not None):
        raise ApiError('tool_choice needs both type "tool" and name, or neither', param="tool_choice")
    for each in lacking:
        if each.name == choice.name or (choice.type == "any" and not tools):
            message = f"tool_choice requires {each.type}, but only tools with an input_schema can be called here"
            raise ApiError(message, param="tool_choice")
    return choose_tools(tools, _MODES[choice.type], choice.name, parallel=not choice.disable_parallel_tool_use)


def shown_tools(body: CountRequest) -> list[dict[str, Any]]:
    """In the shape that templates read."""
    return [
        {
            "type": "function",
            "function": {"name": each.name, "description": each.description, "parameters": each.input_schema},
        }
        for each in body.tools
        if isinstance(each, ClientTool)
    ]
