"""From Ollama's messages and tools to a chat."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from relume.server.apis.ollama.schemas import ChatMessage, ToolDefinition
from relume.server.errors import ApiError
from relume.server.fields import read_base64, read_data_url
from relume.types.chat_history import Message


def read_messages(messages: Sequence[ChatMessage]) -> Iterator[Message]:
    """Templates link a result to its call by an id, which most of Ollama's clients leave out."""
    unanswered = _Unanswered({})
    for index, message in enumerate(messages):
        param = f"messages[{index}]"
        if message.role != "assistant" and (message.tool_calls or message.thinking):
            raise ApiError(f"{param} has tool_calls or thinking, which only an assistant's message may", param=param)
        plain: Message = {"role": message.role, "content": read_content(message.content, message.images, f"{param}.")}
        if message.thinking:
            plain["reasoning_content"] = message.thinking
        if message.tool_calls:
            # An id that follows from the call's place is the same in the next turn, whose prompt is then cached.
            plain["tool_calls"] = [
                {"id": call.id or f"c{index:04}{at:04}", "type": "function", "function": call.function.model_dump()}
                for at, call in enumerate(message.tool_calls)
            ]
            unanswered = _Unanswered({call["id"]: call["function"]["name"] for call in plain["tool_calls"]})
        if message.role == "tool":
            plain |= unanswered.link(message)
        elif message.tool_name:
            plain["name"] = message.tool_name
        yield plain


def read_content(text: str, images: Sequence[str], place: str = "") -> str | list[dict[str, Any]]:
    """As in Ollama, the pictures come before the text."""
    parts: list[dict[str, Any]] = []
    for at, image in enumerate(images):
        read = read_data_url if image.startswith("data:") else read_base64
        parts.append({"type": "image", "image": read(image, f"{place}images[{at}]")})
    return parts + [{"type": "text", "text": text}] * bool(text) if parts else text


def read_tool(tool: ToolDefinition) -> dict[str, Any]:
    function = tool.function.model_dump(exclude_unset=True)
    if "parameters" in function:  # Go writes null for a tool without properties
        function["parameters"] = {key: value for key, value in function["parameters"].items() if value is not None}
    return {"type": "function", "function": function}


class _Unanswered:
    """The last message's calls that have no result yet."""

    def __init__(self, names: dict[str, str]) -> None:
        self._names = names  # by id
        self._ids = defaultdict[str, list[str]](list)  # by name, and all under the empty one; the first is last
        for call, name in reversed(names.items()):
            self._ids[name].append(call)
            self._ids[""].append(call)

    def link(self, result: ChatMessage) -> Message:
        """Takes out its call: by id, or else the first that has its name, if it gives one."""
        call, alike = result.tool_call_id, self._ids[result.tool_name]
        while alike and alike[-1] not in self._names:
            alike.pop()
        if alike and call not in self._names:
            call = alike[-1]
        link = {"tool_call_id": call, "name": self._names.pop(call, result.tool_name)}
        return {key: value for key, value in link.items() if value}
