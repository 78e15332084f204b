"""Which repairs a template needs, found by trying it on a small chat for each."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from relume.prompts import repairs
from relume.prompts.message_forms import in_form_of
from relume.prompts.repairs import Chat
from relume.prompts.template_probes import SAMPLE_TOOL, calling, result_of_call, try_rendering
from relume.prompts.tools_as_text import with_calls_as_text, with_stray_results_as_text
from relume.prompts.tracing import lost_from
from relume.types.chat_history import Message

Repair = Callable[[Chat], Chat]


def _says(role: str, content: Any = "Some text.") -> Message:
    return {"role": role, "content": content}


_SYSTEM, _USER, _ANSWER = map(_says, ("system", "user", "assistant"))
_CALL, _RESULT = calling({"x": "y"}), result_of_call("Some text.")
_CALL_AND_TEXT = _CALL | {"content": "Some text.", "reasoning_content": "Hm."}
_TWO_CALLS = _CALL | {"tool_calls": _CALL["tool_calls"] * 2}
_BARE_CALL = _CALL | {"tool_calls": [_CALL["tool_calls"][0]["function"]]}

# In the order in which they apply, each with the chats that a template must show whole to do without it.
_TRIALS: dict[Repair, list[Chat]] = {
    repairs.merge_first_system_messages: [[_SYSTEM, _SYSTEM, _USER]],
    repairs.give_later_system_messages_to_user: [[_USER, _ANSWER, _SYSTEM, _USER], [_USER, _SYSTEM]],
    repairs.put_system_in_first_question: [[_SYSTEM, _USER]],
    with_calls_as_text: [[_USER, _CALL, _RESULT]],
    repairs.write_data_as_json: [[_USER, _CALL, result_of_call({"x": "y"})]],
    repairs.make_arguments_objects: [[_USER, calling("{broken"), _RESULT]],
    repairs.link_calls_and_results: [[_USER, _BARE_CALL, _says("tool")]],
    repairs.make_one_call_a_turn: [[_USER, _TWO_CALLS, _RESULT, _RESULT]],
    with_stray_results_as_text: [[_USER, _ANSWER, _RESULT]],
    repairs.merge_user_turns: [[_USER, _USER]],
    repairs.merge_assistant_turns: [[_USER, _ANSWER, _ANSWER, _USER]],
    repairs.set_text_before_calls: [[_USER, _CALL_AND_TEXT, _RESULT, _ANSWER, _USER]],
    repairs.open_with_user: [[_ANSWER, _USER], [_CALL, _RESULT, _ANSWER, _USER]],
    repairs.add_missing_question: [[_ANSWER]],
    repairs.alternate_around_calls: [[_USER, _CALL, _RESULT, _USER]],
    repairs.put_system_in_last_question: [[_SYSTEM, _USER, _ANSWER]],
    repairs.fill_empty_messages: [[_USER, _says("assistant", ""), _USER], [_says("user", "")]],
}
ALL_REPAIRS = tuple(_TRIALS)  # together they leave only a user and an assistant, who speak in turn

# A turn that is under way, and for each repair a way in which it may go on.
_ADDED, _LAST_RESULT = "Added text.", "Last result."
_TURN = [_SYSTEM, _USER, _CALL | {"reasoning_content": "Hm."}, _RESULT]
_BREAKS: dict[Repair, Chat] = {
    repairs.add_system_messages_to_results: [*_TURN, _says("system", _ADDED)],
    repairs.add_text_of_calls_to_thoughts: [*_TURN, _CALL_AND_TEXT | {"content": _ADDED}, result_of_call(_LAST_RESULT)],
}


@lru_cache(maxsize=64)
def shows_a_plain_chat(template: str, with_tools: bool) -> bool:
    """One that does not, such as a template for the last question alone, means to leave messages out."""
    return _shows(template, [_USER, _ANSWER, _USER], with_tools)


@lru_cache(maxsize=64)
def needed_repairs(template: str, with_tools: bool) -> tuple[Repair, ...]:
    needed: tuple[Repair, ...] = ()
    for repair, chats in _TRIALS.items():
        if not all(_shows(template, repaired(chat, needed), with_tools) for chat in chats):
            needed += (repair,)
    return needed


def with_turn_unbroken(chat: Chat, template: str, with_tools: bool) -> Chat:
    """Keeps a row of calls one turn, so that each prompt in it extends the last and the model keeps its thoughts."""
    for repair in _BREAKS:
        if (candidate := repair(chat)) != chat and _mends_a_break(repair, template, with_tools):
            chat = candidate
    return chat


@lru_cache(maxsize=64)
def _mends_a_break(repair: Repair, template: str, with_tools: bool) -> bool:
    def prompt(chat: Chat) -> str:
        fitted = [in_form_of(template, each) for each in repaired(chat, needed_repairs(template, with_tools))]
        return try_rendering(template, fitted, [SAMPLE_TOOL] if with_tools else None)

    def goes_on(later: Chat) -> bool:
        text, through_result = prompt(later), prompt(_TURN).rpartition(_RESULT["content"])[0]
        return text.startswith(through_result) and _ADDED in text and _LAST_RESULT not in text.partition(_ADDED)[0]

    return not goes_on(_BREAKS[repair]) and goes_on(repair(_BREAKS[repair]))


def repaired(chat: Chat, chosen: tuple[Repair, ...]) -> Chat:
    for repair in chosen:
        chat = repair(chat)
    return chat


def _shows(template: str, chat: Chat, with_tools: bool) -> bool:
    return lost_from(chat, template, [SAMPLE_TOOL] if with_tools else [], {}) == []
