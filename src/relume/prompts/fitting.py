"""Fits a chat, as callers write it, to what a chat template takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from relume.prompts.message_forms import in_common_form, in_form_of
from relume.prompts.template_probes import shows_tools
from relume.prompts.tool_forms import tools_for
from relume.prompts.tools_as_text import with_tools_as_text
from relume.prompts.unwritten_calls import with_calls_written
from relume.types.chat_history import Message
from relume.types.errors import InputError

Tools = list[dict[str, Any]]


def fit_to_template(
    messages: Sequence[Message], tools: Tools, variables: Mapping[str, Any], template: str, tools_as_text: bool
) -> tuple[list[Message], Tools]:
    """New messages, and the tools that are left for the template to show."""
    knows_tools = shows_tools(template) if tools else "tool" in template
    tools_as_text = tools_as_text or not knows_tools
    chat = [in_common_form(message, template, tools_as_text) for message in messages]
    if tools_as_text:
        chat, tools = with_tools_as_text(chat, tools), []
    chat, tools = with_calls_written(chat, template), tools_for(template, tools)
    if chat and not _is_one_question(chat):
        chat = _shown_whole(chat, template, tools, variables)
    return [in_form_of(template, message) for message in chat], tools


def _is_one_question(chat: list[Message]) -> bool:
    """There is nothing to repair in that, so the first prompt of most programs is spared the trials."""
    match chat:
        case [{"role": "user", "content": str(text)}]:
            return bool(text)
    return False


def _shown_whole(chat: list[Message], template: str, tools: Tools, variables: Mapping[str, Any]) -> list[Message]:
    """The chat itself if the template shows all of it, or else with the repairs that this takes."""
    from relume.prompts.strictness import ALL_REPAIRS, needed_repairs, repaired, shows_a_plain_chat, with_turn_unbroken
    from relume.prompts.tracing import lost_from

    if not shows_a_plain_chat(template, bool(tools)):
        return chat
    chat = with_turn_unbroken(chat, template, bool(tools))
    if (lost := lost_from(chat, template, tools, variables)) == []:
        return chat
    for repairs in (needed_repairs(template, bool(tools)), ALL_REPAIRS):
        candidate = repaired(chat, repairs)
        if (still_lost := lost_from(candidate, template, tools, variables)) == []:
            return candidate
    if lost := still_lost or lost:
        raise InputError(f"the chat template leaves out {lost[0]}; change its role or content, or use another template")
    return candidate  # on which the template will fail in its own words
