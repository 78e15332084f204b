"""How a model thinks and calls tools, found by trying its chat template."""

import re
from typing import Any

from relume.server.tools import FORMATS, HERMES, MARKERS, ToolFormat
from relume.text.tokenizer import Tokenizer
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


class Dialect:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        own = _tool_format(tokenizer)
        self.knows_tools = own is not None  # if not, the prompt must explain them
        self.tool_format = own or HERMES
        self.thinks = "<think>" in tokenizer.chat_template or "</think>" in tokenizer.chat_template
        self.marker_ids = {
            marker: token
            for marker in MARKERS
            for token in tokenizer.encode_ids(marker, add_special_tokens=False)
            if tokenizer.token_bytes(token) == marker.encode()
        }

    def thinking_after(self, prompt: list[int]) -> tuple[bool, bool]:
        """Whether the prompt has begun a thought, and whether the answer may begin one."""
        ending = self._tokenizer.decode_ids(prompt[-12:], skip_special_tokens=False).rstrip()
        return ending.endswith("<think>"), self.thinks and not ending.endswith(("<think>", "</think>"))

    def grammar_token(self, marker: str) -> int | None:
        """The marker's id, if llguidance keeps that token out of all text, so that a grammar must name it."""
        token = self.marker_ids.get(marker)
        return token if marker.startswith("<") or token in self._tokenizer.control_token_ids else None


def _tool_format(tokenizer: Tokenizer) -> ToolFormat | None:
    try:
        text = tokenizer.apply_chat_template(_CHAT, add_generation_prompt=True, tools=[_TOOL])
    except RelumeError:
        return None
    return next((each for each in FORMATS if _DESCRIPTION in text and re.search(each.signature, text)), None)
