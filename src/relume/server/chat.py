"""What a chat needs in any API: limits, a prompt whose answer can be read, and the effort of reasoning."""

import json
from dataclasses import replace
from typing import Any

from relume.answers.answer_format import AnswerFormat
from relume.answers.formats import thought_format_of
from relume.prompts.prompt import Prompt
from relume.runtime.core import Core
from relume.server import limits
from relume.server.errors import ApiError
from relume.types.chat_history import ChatHistory


def encode_chat(core: Core, form: AnswerFormat, chat: ChatHistory, must_fit: bool = True) -> Prompt:
    """A picture in `chat` must be bytes: a string would be opened as a path."""
    if not core.tokenizer.chat_template:
        raise ApiError(
            "this model has no chat template; use /v1/completions, or serve it with --chat-template FILE",
            param="messages",
        )
    messages = chat.get_messages()
    limits.check_schema_size(chat.get_tools(), "tools")
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    if (pictures := sum(part["type"] == "image" for part in parts)) > limits.PICTURES:
        raise ApiError(f"the chat has {pictures} pictures, but the limit is {limits.PICTURES}", param="messages")
    text = json.dumps([messages, chat.get_extra_context()], ensure_ascii=False, default=lambda picture: None)
    limits.check_text_length(len(text), core.context_length, "messages")
    prompter = core.prompter if must_fit else replace(core.prompter, context_length=None)
    with limits.reporting_overflow("messages"):
        return prompter.encode_chat(chat, tools_as_text=form.own_tool_format is None)


def reasoning_variables(template: str, effort: str | None) -> dict[str, Any]:
    """The template's variables that ask for this effort."""
    if effort is None:
        return {}
    if "reasoning_effort" in template:
        return {"reasoning_effort": effort}
    if effort == "none" and ("enable_thinking" in template or not thought_format_of(template)):
        return {"enable_thinking": False}
    message = "this model's template has no such reasoning_effort; leave it out"
    raise ApiError(message, param="reasoning_effort", code="unsupported_parameter")
