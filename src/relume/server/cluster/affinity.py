"""The text by which Ray's router finds the replica that has seen a request's beginning."""

import json
from typing import Any

from pydantic_core import from_json

from relume.server.apis.anthropic.history import BILLING_LINE

_ROUTED_CHARACTERS = 8192
# The fields of all the APIs that become part of a prompt, in the order in which they do.
_BEFORE_MESSAGES = ("tools", "system", "instructions", "context")
_AFTER_MESSAGES = ("input", "input_extra", "input_prefix", "prompt", "input_suffix", "suffix")


def routing_text(body: bytes) -> str:
    """Stands for the beginning of the prompt. What is wrong with a body is for the replica to say."""
    try:
        value = from_json(body)
        messages = [message.get("content") for message in value.get("messages") or ()]
        parts = [*map(value.get, _BEFORE_MESSAGES), *messages, *map(value.get, _AFTER_MESSAGES)]
    except (ValueError, AttributeError, TypeError):
        return ""
    text = ""
    for part in filter(None, parts):
        for piece in part if isinstance(part, list) else [part]:
            text += _text_of(piece)[: _ROUTED_CHARACTERS - len(text)]
            if len(text) == _ROUTED_CHARACTERS:
                return text
    return text


def _text_of(piece: Any) -> str:
    """Without what changes between the turns of one chat: a billing line, and a block's `cache_control`."""
    text = piece.get("text") if isinstance(piece, dict) else piece
    return BILLING_LINE.sub("", text) if isinstance(text, str) else json.dumps(piece)
