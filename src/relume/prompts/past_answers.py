"""Sets apart the thought of a past answer that comes back as the model wrote it, with its markers.

A message cannot write control tokens. So the template would not find such markers, and the model would read them, and
the thought, as something that it had said.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from relume.text.markers import GEMMA_THOUGHT, HARMONY, MISTRAL_THOUGHT, THINK
from relume.text.tokenizer import Tokenizer
from relume.types.chat_history import Message

_FINAL = r"<\|channel\|>final[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>"
_ANALYSIS = r"<\|channel\|>analysis<\|message\|>(.*?)(?:<\|end\|>|\Z)"
_CUT_OFF_HEADER = r"(?:<\|start\|>\w*(?:<\|channel\|>\w*)?)?\Z"
# Each matches the start of an answer, up to what was said. A thought that was cut short runs to the end.
_THOUGHTS = {
    HARMONY: rf"{_FINAL}|{_ANALYSIS}(?:.*?{_FINAL}|{_CUT_OFF_HEADER})?",
    GEMMA_THOUGHT: r"\s*<\|channel>(?:thought\n)?(.*?)(?:<channel\|>|\Z)",
    MISTRAL_THOUGHT: r"\s*\[THINK\](.*?)(?:\[/THINK\]|\Z)",
    THINK: r"\s*<think>(.*?)(?:</think>\s*|\Z)",
}


class WrittenAnswer(NamedTuple):
    thought: str
    said: str
    in_thought: bool  # it was cut short there


def split_answer(text: str, markers: tuple[str, ...]) -> WrittenAnswer | None:
    """None if it does not begin with these markers."""
    if not (found := re.match(_THOUGHTS[markers], text, re.DOTALL)):
        return None
    return WrittenAnswer(found[1] or "", text[found.end() :], in_thought=found.end(1) == len(text))


def with_thoughts_apart(messages: Sequence[Message], tokenizer: Tokenizer, template: str) -> list[Message]:
    shown = {
        tokenizer.token_bytes(token).decode() for token in tokenizer.control_token_ids - tokenizer.hidden_token_ids
    }
    for markers in _THOUGHTS:
        if shown.issuperset(markers):
            messages = [_with_thought_apart(message, markers, template) for message in messages]
    return list(messages)


def _with_thought_apart(message: Message, markers: tuple[str, ...], template: str) -> Message:
    content = "" if message.get("content") is None else message["content"]
    if message.get("role") != "assistant" or not isinstance(content, str):
        return message
    found = split_answer(content, markers)
    thought, said = (found.thought, found.said) if found else (message.get("reasoning_content"), content)
    if markers == MISTRAL_THOUGHT and markers[0] in template and (found or thought):  # it takes one only as a part
        return message | {"content": [{"type": "thinking", "thinking": thought}, {"type": "text", "text": said}]}
    if not found:
        return message
    return {"reasoning_content": thought} | message | {"content": said}
