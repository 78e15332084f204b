"""From OpenAI's messages and tools to what a chat template expects."""

import json
from typing import Any

from relume.pipelines.core import Core
from relume.pipelines.prompts import Prompt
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
    chat = [_for_template(message, f"messages[{index}]") for index, message in enumerate(messages)]
    check_text_length(core, len(json.dumps([chat, variables], ensure_ascii=False)), "messages")
    if not dialect.knows_tools:
        chat, definitions = _with_tools_as_text(chat, definitions), []
    history = ChatHistory(chat)
    history.set_tools(definitions)
    history.set_extra_context(variables)
    return core.encode(history, templated=True)


def _for_template(message: Message, param: str) -> dict[str, Any]:
    plain = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    plain["role"] = "system" if message.role == "developer" else message.role
    if isinstance(message.content, str):
        plain["content"] = message.content or message.refusal or ""
    else:
        plain["content"] = "\n".join(_text(part, f"{param}.content[{at}]") for at, part in enumerate(message.content))
    if message.tool_calls:
        plain["tool_calls"] = [call.model_dump() for call in message.tool_calls]
        for call in plain["tool_calls"]:
            call["function"]["arguments"] = _arguments(call["function"]["arguments"])
    return plain


def _text(part: Part, param: str) -> str:
    if part.model_fields_set != {"type", part.type}:
        raise ApiError(f'{param} is of type "{part.type}", so it must hold {part.type} and nothing else', param=param)
    if part.image_url:
        raise ApiError("this model takes no pictures; serve a vision model", param=param)
    return part.text or part.refusal or ""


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
            plain[-1]["content"] += "\n" + response
        else:
            plain.append({"role": "user", "content": response})
    if definitions:  # not in a new system message: some templates refuse one, and others would lose their own
        guide = _TOOL_GUIDE.format(functions="\n".join(_dumps(tool["function"]) for tool in definitions))
        plain[0]["content"] = f"{guide}\n\n{plain[0]['content']}"
    return plain


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
