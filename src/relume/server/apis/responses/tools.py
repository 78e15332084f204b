"""A model knows only a flat list of functions. Namespaces and custom tools become such, and calls are mapped back."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from relume.answers.tools import Tool, ToolCall, ToolUse
from relume.server import limits
from relume.server.apis.responses.items import CustomCallItem, FunctionCallItem
from relume.server.apis.responses.schemas import (
    OWN_TOOL_TYPES,
    BuiltInTool,
    CustomTool,
    FunctionTool,
    Namespace,
    ResponseRequest,
    ToolDefinition,
    ToolName,
)
from relume.server.chat import choose_tools, new_call_id
from relume.server.errors import ApiError
from relume.server.unknown_fields import meant_name
from relume.types.settings import brief

_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}


class _Function(NamedTuple):
    given: FunctionTool | CustomTool
    namespace: str = ""
    introduction: str = ""  # the namespace's description, which only its first tool repeats

    @property
    def tool(self) -> Tool:
        name = _flat_name(self.namespace, self.given.name)
        if isinstance(self.given, CustomTool):
            return Tool(name, _FREE_TEXT)
        return Tool(name, self.given.parameters, self.given.strict)

    @property
    def grammar(self) -> str:
        if isinstance(self.given, CustomTool) and (form := self.given.format).type == "grammar":
            return f"The input must match this {form.syntax} grammar:\n{form.definition}"
        return ""

    def as_shown(self) -> dict[str, Any]:
        description = "\n\n".join(filter(None, (self.introduction, self.given.description, self.grammar)))
        parameters = self.tool.parameters or {"type": "object", "properties": {}}
        function = {"name": self.tool.name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}


class Toolbox:
    """The tools of one request. `shown` is for the template, and `use` says which calls an answer may make."""

    def __init__(self, body: ResponseRequest, ignored: list[str]) -> None:
        functions = list(_flattened(body.tools))
        if len(functions) > limits.TOOLS:
            message = f"with those in namespaces there are {len(functions)} tools, but the limit is {limits.TOOLS}"
            raise ApiError(message, param="tools")
        built_in = dict.fromkeys(_checked_type(tool) for tool in body.tools if isinstance(tool, BuiltInTool))
        ignored += [f"tools[].{kind}" for kind in built_in]
        ignored += ["tools[].format"] * any(function.grammar for function in functions)  # it is shown, not enforced
        if body.tool_choice == "required" and built_in and not functions:
            raise _not_runnable(next(iter(built_in)))
        functions, self.use = _choose(functions, body)
        self.shown = [function.as_shown() for function in functions] if self.use.tools else []
        self._functions = {function.tool.name: function for function in functions}

    def item_of(self, call: ToolCall) -> dict[str, Any]:
        """Without an id and a status."""
        item = {"type": "function_call", "call_id": new_call_id(), "name": call.name, "arguments": call.arguments}
        if function := self._functions.get(call.name):
            item["name"] = function.given.name
            if function.namespace:
                item["namespace"] = function.namespace
            if isinstance(function.given, CustomTool):
                item["type"], item["input"] = "custom_tool_call", _free_text(item.pop("arguments"))
        return item


def past_call(item: FunctionCallItem | CustomCallItem) -> dict[str, Any]:
    """As the model would have made it."""
    if isinstance(item, CustomCallItem):
        arguments = json.dumps({"input": item.input}, ensure_ascii=False)
    else:
        arguments = item.arguments
    function = {"name": _flat_name(item.namespace, item.name), "arguments": arguments}
    return {"id": item.call_id, "type": "function", "function": function}


def _flat_name(namespace: str, name: str) -> str:
    """Some releases of Codex end a namespace with the separator."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _flattened(tools: list[ToolDefinition]) -> Iterator[_Function]:
    for tool in tools:
        if isinstance(tool, Namespace):
            for index, member in enumerate(tool.tools):
                yield _Function(member, tool.name, "" if index else tool.description)
        elif not isinstance(tool, BuiltInTool):
            yield _Function(tool)


def _checked_type(tool: BuiltInTool) -> str:
    if meant := meant_name(tool.type, OWN_TOOL_TYPES):
        raise ApiError(f"the tool type {tool.type!r} is unknown; did you mean {meant}?", param="tools")
    return tool.type


def _choose(functions: list[_Function], body: ResponseRequest) -> tuple[list[_Function], ToolUse]:
    """The functions to show, and their use."""
    choice, tools = body.tool_choice, [function.tool for function in functions]
    if isinstance(choice, str):
        return functions, choose_tools(tools, choice, parallel=body.parallel_tool_calls)
    if choice.type != "allowed_tools":
        return functions, choose_tools(tools, "required", _named(choice, functions))
    names = {_named(each, functions) for each in choice.tools if each.type in OWN_TOOL_TYPES}
    if choice.mode == "required" and choice.tools and not names:
        raise _not_runnable(choice.tools[0].type)
    allowed = [function for function in functions if function.tool.name in names]
    return allowed, choose_tools([each.tool for each in allowed], choice.mode, parallel=body.parallel_tool_calls)


def _named(choice: ToolName, functions: list[_Function]) -> str:
    """The flat name. A choice may leave out the namespace if no other tool has that name."""
    if choice.type not in OWN_TOOL_TYPES:
        raise _not_runnable(choice.type)
    alike = [function for function in functions if function.given.name == choice.name]
    if choice.namespace or len(alike) > 1:
        alike = [function for function in alike if function.namespace == choice.namespace]
    if not alike:
        message = f"tool_choice names {brief(choice.name)}, which is not one function or custom tool of tools"
        raise ApiError(message, param="tool_choice")
    return alike[0].tool.name


def _not_runnable(kind: str) -> ApiError:
    message = f"tool_choice requires the built-in tool {kind!r}, which Relume lacks; give it as a function"
    return ApiError(message, param="tool_choice", code="unsupported_parameter")


def _free_text(arguments: str) -> str:
    """A model may misname the one argument. Anything else goes to the tool as it was written, for it to refuse."""
    match list(json.loads(arguments).values()):
        case [str(text)]:
            return text
    return arguments
