"""How one model thinks and calls tools, found from its chat template."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from relume.answers.channel_reader import ChannelReader
from relume.answers.formats import MARKERS, TOOL_FORMATS, thought_format_of
from relume.answers.formats.base import ThoughtFormat, ToolFormat
from relume.answers.formats.explained import EXPLAINED
from relume.answers.formats.harmony import HARMONY, HARMONY_CALLS
from relume.answers.formats.hermes import HERMES, THINK
from relume.answers.reader import AnswerReader, Reader
from relume.answers.tools import Tool
from relume.text.tokenizer import Tokenizer
from relume.types.chat_history import Message
from relume.types.errors import RelumeError

_DESCRIPTION = "Shows how tools are written."
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "Any."}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": _DESCRIPTION, "parameters": _PARAMETERS}}
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
_CHAT: list[dict[str, Any]] = [
    {"role": "user", "content": "Go."},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "1", "tool_call_id": "abcdefghi", "name": "probe"},
]
_ENDING_TOKENS = 12  # enough for a thought's tag, spelt letter by letter, and the blanks after it


class AnswerFormat:
    """Cheap to make: the template is tried on tools only when they are asked about."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, own = tokenizer, thought_format_of(tokenizer.chat_template)
        self.thought_format, self._thinks = own or THINK, bool(own)

    def opens_thought(self, prompt: Sequence[int]) -> bool:
        """Whether the answer begins inside a thought."""
        return self._ending(prompt).endswith(self.thought_format.opener)

    def may_open_thought(self, prompt: Sequence[int]) -> bool:
        """Whether the template knows thoughts, and has left it to the answer to begin one."""
        thought = self.thought_format
        return self._thinks and not self._ending(prompt).endswith((thought.opener, thought.closer))

    @property
    def answer_header(self) -> list[int]:
        """The tokens that gpt-oss writes before it says anything, and for which a schema leaves no room."""
        header = self.thought_format.answer_header
        return self._tokenizer.encode_ids(header, add_special_tokens=False) if header else []

    @cached_property
    def own_tool_format(self) -> ToolFormat | None:
        """None if the template has none that can be read. The prompt must then explain one."""
        sample = self._sample_with_tools
        return next(
            (each for each in TOOL_FORMATS if _DESCRIPTION in sample and re.search(each.signature, sample)), None
        )

    @property
    def tool_format(self) -> ToolFormat:
        return self.own_tool_format or EXPLAINED

    def reader(self, prompt: Sequence[int], tools: Iterable[Tool] = (), enforced: bool = False) -> Reader:
        """`enforced` is whether the answer is held to a `chat_grammar`."""
        schemas, thinking = {tool.name: tool.parameters for tool in tools}, self.opens_thought(prompt)
        tool_format = self.tool_format if schemas else HERMES  # without tools, none is used
        if self.thought_format is not HARMONY:
            return AnswerReader(tool_format, schemas, self.thought_format, thinking, enforced)
        in_text, in_messages = ({}, schemas) if tool_format is HARMONY_CALLS else (schemas, {})
        return ChannelReader(AnswerReader(tool_format, in_text, HARMONY, False, enforced), in_messages, thinking)

    def marker_tokens(self, with_tools: bool) -> list[int]:
        """The tokens that a decoder must show, also if they are control tokens, for the reader to find them."""
        formats: list[ThoughtFormat | ToolFormat] = [self.thought_format, *([self.tool_format] if with_tools else [])]
        markers = dict.fromkeys(marker for each in formats for marker in each.markers)
        return [self._marker_ids[marker] for marker in markers if marker in self._marker_ids]

    def grammar_token(self, marker: str) -> int | None:
        """The marker's id, if llguidance keeps that token out of all text, so that a grammar must name it."""
        token = self._marker_ids.get(marker)
        return token if marker.startswith("<") or token in self._tokenizer.control_token_ids else None

    def as_message(self, prompt: Sequence[int], answer: str) -> Message:
        """The answer as a turn of its chat.

        A thought that the prompt opened is set apart. Its opener is not in the answer, nor its closer if the answer
        was cut short, so a template could take it for what was said.
        """
        if not self.opens_thought(prompt):
            return {"role": "assistant", "content": answer}
        parts = self.reader(prompt).read(answer, final=True)
        return {"role": "assistant", "content": parts.content, "reasoning_content": parts.reasoning}

    def _ending(self, prompt: Sequence[int]) -> str:
        return self._tokenizer.decode_ids(prompt[-_ENDING_TOKENS:], skip_special_tokens=False).rstrip()

    @cached_property
    def _marker_ids(self) -> dict[str, int]:
        return {
            marker: token
            for marker in MARKERS
            for token in self._tokenizer.encode_ids(marker, add_special_tokens=False)
            if self._tokenizer.token_bytes(token) == marker.encode()
        }

    @cached_property
    def _sample_with_tools(self) -> str:
        try:
            return self._tokenizer.apply_chat_template(_CHAT, add_generation_prompt=True, tools=[_TOOL])
        except RelumeError:
            return ""
