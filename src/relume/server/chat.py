"""What a chat needs in any API: limits, a prompt whose answer can be read, and the effort of reasoning."""

from dataclasses import replace
from typing import Any

from relume.answers.answer_format import AnswerFormat
from relume.answers.formats import thought_format_of
from relume.prompts.prompt import Prompt
from relume.runtime.core import Core
from relume.server import limits
from relume.server.errors import ApiError
from relume.server.pictures import expect_pictures, keep_small
from relume.server.preparation import Preparation
from relume.types.chat_history import ChatHistory


def encode_chat(
    core: Core, form: AnswerFormat, chat: ChatHistory, preparation: Preparation, must_fit: bool = True
) -> Prompt:
    """A picture in `chat` must be bytes: a string would be opened as a path."""
    if not core.tokenizer.chat_template:
        raise ApiError(
            "this model has no chat template; use /v1/completions, or serve it with --chat-template FILE",
            param="messages",
        )
    messages = chat.get_messages()
    tools = limits.check_schema_size(chat.get_tools(), "tools")
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    if len(files := [part["image"] for part in parts if part["type"] == "image"]) > limits.PICTURES:
        raise ApiError(f"the chat has {len(files)} pictures, but the limit is {limits.PICTURES}", param="messages")
    characters = limits.json_length([messages, chat.get_extra_context()], limits.TEXT_CHARACTERS)
    limits.check_text_length(characters, core.context_length, "messages")
    preparation.expect_text(characters + tools, core.context_length if must_fit and not files else None)
    pixels = expect_pictures(files, preparation) if files else 0
    prompter = core.prompter if must_fit else replace(core.prompter, context_length=None)
    with limits.reporting_overflow("messages"):
        prompt = prompter.encode_chat(chat, tools_as_text=form.own_tool_format is None)
    if prompt.pictures:
        keep_small(prompt.pictures, pixels, preparation)
    return prompt


def reasoning_variables(template: str, effort: str | None) -> dict[str, Any]:
    """The template's variables that ask for this effort: none if it has no way to."""
    if effort is None:
        return {}
    if "reasoning_effort" in template:
        return {"reasoning_effort": effort}
    if effort == "none" and ("enable_thinking" in template or not thought_format_of(template)):
        return {"enable_thinking": False}
    return {}
