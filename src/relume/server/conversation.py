"""From OpenAI's messages and tools to what a chat template expects."""

import json
from base64 import b64decode
from typing import Any

from relume.prompts.inputs import Prompt
from relume.runtime.core import Core
from relume.server import limits
from relume.server.dialect import Dialect
from relume.server.errors import ApiError
from relume.server.grammars import check_schema_size
from relume.server.schemas import Message, Part, Tool
from relume.server.task import check_text_length
from relume.types.chat_history import ChatHistory

_TOOL_GUIDE = """You can call these functions:
{functions}

To call one, answer in this form. Its result will follow in <tool_response> tags.
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def encode_conversation(
    core: Core, dialect: Dialect, messages: list[Message], tools: list[Tool], variables: dict[str, Any]
) -> Prompt:
    if not core.tokenizer.chat_template:
        raise ApiError("this model has no chat template; use /v1/completions", param="messages")
    definitions = [tool.model_dump(exclude_unset=True, exclude={"function": {"strict"}}) for tool in tools]
    check_schema_size(definitions, "tools")
    pictures = sum(bool(part.image_url) for each in messages for part in _parts(each))
    if pictures > limits.PICTURES:
        raise ApiError(f"the chat has {pictures} pictures, but the limit is {limits.PICTURES}", param="messages")
    chat = [_for_template(message, f"messages[{index}]") for index, message in enumerate(messages)]
    check_text_length(core, len(json.dumps([chat, variables], ensure_ascii=False, default=lambda _: None)), "messages")
    if not dialect.knows_tools:
        chat, definitions = _with_tools_as_text(chat, definitions), []
    history = ChatHistory(chat)
    history.set_tools(definitions)
    history.set_extra_context(variables)
    return core.encode(history, templated=True)


def _for_template(message: Message, param: str) -> dict[str, Any]:
    plain = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    plain["role"] = "system" if message.role == "developer" else message.role
    parts = [_part(part, f"{param}.content[{at}]") for at, part in enumerate(_parts(message))]
    if isinstance(message.content, str):
        plain["content"] = message.content or message.refusal or ""
    elif all("text" in part for part in parts):
        plain["content"] = "\n".join(part["text"] for part in parts)
    elif message.role == "user":
        plain["content"] = parts
    else:
        raise ApiError(f"{param} has a picture, which only a user's message may", param=param)
    if message.tool_calls:
        if message.role != "assistant":
            raise ApiError(f"{param} has tool_calls, which only an assistant's message may", param=param)
        plain["tool_calls"] = [call.model_dump() for call in message.tool_calls]
        for call in plain["tool_calls"]:
            call["function"]["arguments"] = _arguments(call["function"]["arguments"])
    return plain


def _parts(message: Message) -> list[Part]:
    return [] if isinstance(message.content, str) else message.content


def _part(part: Part, param: str) -> dict[str, Any]:
    if part.model_fields_set != {"type", part.type}:
        raise ApiError(f'{param} is of type "{part.type}", so it must hold {part.type} and nothing else', param=param)
    if part.image_url:
        return {"type": "image", "image": _picture(part.image_url.url, f"{param}.image_url.url")}
    return {"type": "text", "text": part.text or part.refusal or ""}


def _picture(url: str, param: str) -> bytes:
    """Only bytes go on from here: the pipelines would take a string for a path."""
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        message = f"{param} must be like data:image/png;base64,...; this server opens no file and no address"
        raise ApiError(message, param=param)
    try:
        return b64decode("".join(data.split()), validate=True)
    except ValueError as error:
        raise ApiError(f"{param} is not valid base64: {error}", param=param) from None


def _arguments(text: str) -> Any:
    """Templates want an object. What some model once wrote need not be one, and then stays text."""
    try:
        return json.loads(text or "{}")
    except (ValueError, RecursionError):
        return text


def _with_tools_as_text(chat: list[dict[str, Any]], definitions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that knows no tools: they are explained, called and answered in plain messages."""
    plain: list[dict[str, Any]] = []
    for message in chat:
        calls = [f"<tool_call>\n{_dumps(call['function'])}\n</tool_call>" for call in message.pop("tool_calls", ())]
        if calls:
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if message["role"] != "tool":
            plain.append(message)
            continue
        response = f"<tool_response>\n{message['content']}\n</tool_response>"
        if plain and plain[-1]["role"] == "user":  # some templates insist that roles alternate
            plain[-1]["content"] = _between("", plain[-1]["content"], "\n" + response)
        else:
            plain.append({"role": "user", "content": response})
    if definitions:  # not in a new system message: some templates refuse one, and others would lose their own
        guide = _TOOL_GUIDE.format(functions="\n".join(_dumps(tool["function"]) for tool in definitions))
        plain[0]["content"] = _between(f"{guide}\n\n", plain[0]["content"], "")
    return plain


def _between(before: str, content: str | list[dict[str, Any]], after: str) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return before + content + after
    first, last = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
    return [*first, *content, *last]


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
