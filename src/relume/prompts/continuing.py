"""A prompt that stops inside the chat's last message, so that the model goes on with it.

A mark follows the message's text, and the output is cut there. So a template that trims keeps the last blank.
"""

import os
from collections.abc import Callable, Sequence
from typing import Protocol

from relume.prompts.contents import is_text_parts, text_of_parts
from relume.prompts.past_answers import WrittenAnswer, split_answer
from relume.prompts.prompt import AnswerPart
from relume.text.chat_template import REASONING_KEYS, check_message
from relume.text.markers import GEMMA_THOUGHT, HARMONY, MISTRAL_THOUGHT, THINK
from relume.types.chat_history import Message
from relume.types.errors import InputError

_MARK = f"{int.from_bytes(os.urandom(12)):029}"  # digits pass unchanged through a template, and no one can guess these

# What a model writes before its thought, and between that and what it says.
_AROUND_THOUGHT: dict[tuple[str, ...], tuple[str, str]] = {
    HARMONY: ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    GEMMA_THOUGHT: ("<|channel>thought\n", "\n<channel|>"),
    MISTRAL_THOUGHT: MISTRAL_THOUGHT,
    THINK: ("<think>\n", "\n</think>\n"),
}


class Render(Protocol):
    def __call__(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str: ...


def render_unfinished(
    messages: Sequence[Message], template: str, render: Render, escape: Callable[[str], str]
) -> tuple[str, AnswerPart | None]:
    """The text, and the part of the answer in which it stops: None if the last message is still empty."""
    markers = next((each for each in _AROUND_THOUGHT if each[0] in template), None)
    earlier, answer = messages[:-1], _read(messages, markers)
    part: AnswerPart = "thought" if answer.in_thought else "text"
    if not (answer.thought or answer.said or answer.in_thought):
        return render(earlier), None
    last = {key: value for key, value in messages[-1].items() if key not in REASONING_KEYS}
    last["content"] = answer.said + _MARK
    if markers and (answer.thought or answer.in_thought):
        thought = answer.thought.lstrip() if answer.in_thought else answer.thought.strip()
        pieces = render([*earlier, last | {"reasoning_content": thought + _MARK}], False).split(_MARK)
        if len(pieces) == 3:
            return pieces[0] if answer.in_thought else pieces[0] + pieces[1], part
        # The template leaves thoughts out, but the model needs the one that it is answering from.
        opener, closer = _AROUND_THOUGHT[markers]
        text = _without_empty_thought(render(earlier), opener, markers[-1]) + opener + escape(thought)
        return text if answer.in_thought else text + closer + escape(answer.said), part
    text, shown, _ = render([*earlier, last], False).rpartition(_MARK)
    if not shown:
        raise InputError("the chat template leaves out the last message, so it cannot be continued")
    return text, part


def _read(messages: Sequence[Message], markers: tuple[str, ...] | None) -> WrittenAnswer:
    last = check_message(messages[-1]) if messages else {}
    if last.get("role") != "assistant":
        raise InputError("only an assistant's message can be continued; end the chat with one")
    content = last.get("content") or ""
    if last.get("tool_calls") or not (isinstance(content, str) or is_text_parts(content)):
        raise InputError("only text can be continued, and the last message has tool calls or a picture")
    said = content if isinstance(content, str) else text_of_parts(content)
    if not markers:
        return WrittenAnswer("", said, in_thought=False)
    thought = next((str(last[key]) for key in REASONING_KEYS if last.get(key)), "")
    return split_answer(said, markers) or WrittenAnswer(thought, said, in_thought=bool(thought) and not said)


def _without_empty_thought(prompt: str, opener: str, closer: str) -> str:
    """A generation prompt may open a thought, and close it at once if thinking is off."""
    bare = prompt.rstrip().removesuffix(closer).rstrip()
    return bare.removesuffix(opener.rstrip()) if bare.endswith(opener.rstrip()) else prompt
