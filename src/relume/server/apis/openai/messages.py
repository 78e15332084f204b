"""From OpenAI's messages and tools to a chat."""

from typing import Any

from relume.server.apis.openai.schemas import ChatEnding, ChatMessage, Part, ToolDefinition
from relume.server.errors import ApiError
from relume.server.fields import read_data_url
from relume.types.chat_history import ChatHistory, Message


def read_chat(messages: list[ChatMessage], tools: list[ToolDefinition], variables: dict[str, Any]) -> ChatHistory:
    chat = ChatHistory(_message(message, f"messages[{index}]") for index, message in enumerate(messages))
    chat.set_tools(tool.model_dump(exclude_unset=True, exclude={"function": {"strict"}}) for tool in tools)
    chat.set_extra_context(variables)
    return chat


def check_ending(body: ChatEnding) -> None:
    if body.continue_final_message and body.add_generation_prompt and "add_generation_prompt" in body.model_fields_set:
        message = "add_generation_prompt begins a new answer, and continue_final_message goes on with one; give one"
        raise ApiError(message, param="add_generation_prompt")


def unheeded_details(messages: list[ChatMessage]) -> list[str]:
    """The field's path, if a picture asks for another size than the server's one."""
    parts = (part for message in messages if isinstance(message.content, list) for part in message.content)
    unheeded = any(part.image_url and part.image_url.detail in ("low", "original") for part in parts)
    return ["messages[].content[].image_url.detail"] * unheeded


def _message(message: ChatMessage, param: str) -> Message:
    plain = message.model_dump(include={"role", "name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    if isinstance(message.content, list):
        plain["content"] = [_part(part, f"{param}.content[{at}]") for at, part in enumerate(message.content)]
        if not any(part.image_url for part in message.content):
            # Clients send paragraphs as parts, which a template that reads parts would run together.
            plain["content"] = "\n".join(part["text"] for part in plain["content"])
        elif message.role not in ("user", "tool"):
            raise ApiError(f"{param} has a picture, which only a user's message or a tool's result may", param=param)
    elif "content" in message.model_fields_set or message.refusal or not message.tool_calls:
        plain["content"] = message.content or message.refusal or ""
    else:
        plain["content"] = None  # some templates know a tool call by this
    if message.tool_calls:
        if message.role != "assistant":
            raise ApiError(f"{param} has tool_calls, which only an assistant's message may", param=param)
        plain["tool_calls"] = [call.model_dump(exclude_none=True) for call in message.tool_calls]
    return plain


def _part(part: Part, param: str) -> dict[str, Any]:
    if part.model_fields_set != {"type", part.type}:
        raise ApiError(f'{param} is of type "{part.type}", so it must hold {part.type} and nothing else', param=param)
    if part.image_url:
        return {"type": "image", "image": read_data_url(part.image_url.url, f"{param}.image_url.url")}
    return {"type": "text", "text": part.text or part.refusal or ""}
