"""Ways to reshape a chat for a strict template. None drops a text.

Each changes messages where they stand, so a chat that grows keeps its beginning, and with it the prefix cache.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from itertools import takewhile
from typing import Any

from relume.prompts.contents import as_json, is_data, is_empty, is_text_parts, joined
from relume.prompts.message_forms import function_of, with_function
from relume.prompts.tools_as_text import is_result_as_text
from relume.text.chat_template import REASONING_KEYS
from relume.types.chat_history import SYSTEM_ROLES, Message

Chat = list[Message]
Call = dict[str, Any]

_PLAIN_ID = re.compile("[A-Za-z0-9]{9}")  # the only kind that Mistral takes


def merge_first_system_messages(chat: Chat) -> Chat:
    count = _first_turn(chat)
    return [_merged(chat[:count]), *chat[count:]] if count else chat


def give_later_system_messages_to_user(chat: Chat) -> Chat:
    count = _first_turn(chat)
    later = [each | {"role": "user"} if each["role"] in SYSTEM_ROLES else each for each in chat[count:]]
    return chat[:count] + later


def add_system_messages_to_results(chat: Chat) -> Chat:
    """As a user's, one that follows a tool's result would begin a new turn, and the template would redo the last."""
    repaired: Chat = []
    for message in chat:
        if message["role"] in SYSTEM_ROLES and repaired and repaired[-1]["role"] == "tool":
            repaired[-1] = repaired[-1] | {"content": joined([repaired[-1]["content"], message["content"]], "\n\n")}
        else:
            repaired.append(message)
    return repaired


def put_system_in_first_question(chat: Chat) -> Chat:
    if not (count := _first_turn(chat)):
        return chat
    count += count < len(chat) and chat[count]["role"] == "user"
    return [_merged(chat[:count]) | {"role": "user"}, *chat[count:]]


def put_system_in_last_question(chat: Chat) -> Chat:
    """Mistral Nemo's template does so itself, but only if that question ends the chat."""
    count, questions = _first_turn(chat), [index for index, each in enumerate(chat) if each["role"] == "user"]
    if not (count and questions) or (last := questions[-1]) == len(chat) - 1:
        return chat
    return [*chat[count:last], _merged([*chat[:count], chat[last]]), *chat[last + 1 :]]


def merge_user_turns(chat: Chat) -> Chat:
    return _merge_runs(chat, lambda earlier, later: earlier["role"] == later["role"] == "user")


def merge_assistant_turns(chat: Chat) -> Chat:
    return _merge_runs(
        chat, lambda earlier, later: earlier["role"] == later["role"] == "assistant" and "tool_calls" not in earlier
    )


def open_with_user(chat: Chat) -> Chat:
    count = _first_turn(chat)
    if count < len(chat) and chat[count]["role"] == "user":
        return chat
    return [*chat[:count], _filler("user", count), *chat[count:]]


def add_missing_question(chat: Chat) -> Chat:
    if any(each["role"] == "user" and not is_result_as_text(each) for each in chat):
        return chat
    count = _first_turn(chat)
    return [*chat[:count], _filler("user", count), *chat[count:]]


def alternate_around_calls(chat: Chat) -> Chat:
    """Mistral wants questions and answers in turn, and counts neither calls nor results."""
    repaired: Chat = []
    last = "assistant"
    for message in chat:
        if (role := message["role"]) in ("user", "assistant"):
            if role == last:
                repaired.append(_filler("assistant" if role == "user" else "user", len(repaired)))
            last = "user" if "tool_calls" in message else role
        repaired.append(message)
    return repaired


def fill_empty_messages(chat: Chat) -> Chat:
    def is_bare(message: Message) -> bool:
        return is_empty(message["content"]) and "tool_calls" not in message

    return [each | {"content": " "} if is_bare(each) else each for each in chat]


def write_data_as_json(chat: Chat) -> Chat:
    return [each | {"content": as_json(each["content"])} if is_data(each) else each for each in chat]


def make_arguments_objects(chat: Chat) -> Chat:
    """Those that are none, such as broken JSON, become the value of one."""

    def repair(call: Call) -> Call:
        arguments = function_of(call)["arguments"]
        return call if isinstance(arguments, dict) else with_function(call, arguments={"arguments": arguments})

    return [
        each | {"tool_calls": [*map(repair, each["tool_calls"])]} if "tool_calls" in each else each for each in chat
    ]


def link_calls_and_results(chat: Chat) -> Chat:
    """Calls get OpenAI's shape and plain ids, and results their call's id and name."""
    repaired: Chat = []
    for message, results in _with_results(chat):
        calls = [_with_plain_id(call, f"{len(repaired)} {at}") for at, call in enumerate(message.get("tool_calls", ()))]
        repaired.append(message | {"tool_calls": calls} if calls else message)
        for result, at in zip(results, _calls_answered(message, results), strict=True):
            if at is None:
                repaired.append(result)
            else:
                repaired.append(
                    {"name": calls[at]["function"].get("name")} | result | {"tool_call_id": calls[at]["id"]}
                )
    return [
        each | {"tool_call_id": _plain_id(each.get("tool_call_id"))} if each["role"] == "tool" else each
        for each in repaired
    ]


def set_text_before_calls(chat: Chat) -> Chat:
    repaired: Chat = []
    for message in chat:
        if "tool_calls" in message and not is_empty(message["content"]):
            repaired += [{"role": message["role"], "content": message["content"]}, message | {"content": ""}]
        else:
            repaired.append(message)
    return repaired


def add_text_of_calls_to_thoughts(chat: Chat) -> Chat:
    """In the turn that is under way, whose thoughts are still shown. To gpt-oss and Gemma 4, any text ends a turn."""
    turn = [*takewhile(lambda each: "tool_calls" in each or each["role"] not in ("user", "assistant"), chat[::-1])]

    def repair(message: Message) -> Message:
        content = message["content"]
        if "tool_calls" not in message or is_empty(content) or not (isinstance(content, str) or is_text_parts(content)):
            return message
        thought = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
        others = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        return others | {"content": "", "reasoning_content": joined([thought, content], "\n\n")}

    return [*chat[: len(chat) - len(turn)], *map(repair, reversed(turn))]


def make_one_call_a_turn(chat: Chat) -> Chat:
    """Each call comes just before its result. Those without one come first."""
    repaired: Chat = []
    for message, results in _with_results(chat):
        if len(calls := message.get("tool_calls", ())) < 2:
            repaired += [message, *results]
            continue
        answered = _calls_answered(message, results)
        unanswered = [(None, at) for at in sorted(set(range(len(calls))).difference(answered))]
        turn = message  # its text and thought go with the first call
        for result, at in [*unanswered, *zip(results, answered, strict=True)]:
            if at is not None:
                repaired.append(turn | {"tool_calls": [calls[at]]})
                turn = {"role": message["role"], "content": ""}
            if result is not None:
                repaired.append(result)
    return repaired


def _first_turn(chat: Chat) -> int:
    """How many system messages come before it."""
    return len(list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, chat)))


def _filler(role: str, place: int) -> Message:
    """Its place makes it unlike any other: Mistral Nemo lists the tools before each message that equals the last."""
    return {"role": role, "content": "", "place": place}


def _merge_runs(chat: Chat, belong_together: Callable[[Message, Message], bool]) -> Chat:
    runs: list[Chat] = []
    for message in chat:
        if runs and belong_together(runs[-1][-1], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merged(run) for run in runs]


def _merged(run: Sequence[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    keys = [key for key in ("content", *REASONING_KEYS) if any(key in message for message in run)]
    return run[-1] | {key: joined((message.get(key) for message in run), "\n\n") for key in keys}


def _with_results(chat: Chat) -> Iterator[tuple[Message, Chat]]:
    """Each message, with the results that follow it if it has calls."""
    index = 0
    while index < len(chat):
        end = index + 1
        while "tool_calls" in chat[index] and end < len(chat) and chat[end]["role"] == "tool":
            end += 1
        yield chat[index], chat[index + 1 : end]
        index = end


def _calls_answered(message: Message, results: Chat) -> list[int | None]:
    """For each result, the place of its call: by id or, where ids are missing or repeated, in order."""
    waiting: dict[str, list[int]] = {}
    for at, call in reversed(list(enumerate(message.get("tool_calls", ())))):
        waiting.setdefault(str(call.get("id")), []).append(at)
    by_id = [places.pop() if (places := waiting.get(str(each.get("tool_call_id")))) else None for each in results]
    left = iter(sorted(at for places in waiting.values() for at in places))
    return [
        next(left, None) if at is None and not result.get("tool_call_id") else at
        for result, at in zip(results, by_id, strict=True)
    ]


def _with_plain_id(call: Call, place: str) -> Call:
    function = function_of(call)
    if function is call:
        function = {"name": call.get("name"), "arguments": call["arguments"]}
    return call | {"type": "function", "function": function, "id": _plain_id(call.get("id") or place)}


def _plain_id(given: object) -> str:
    if isinstance(given, str) and _PLAIN_ID.fullmatch(given):
        return given
    return sha256(ascii(given).encode()).hexdigest()[:9]
