"""What Relume knows about a tokenizer beyond its `tokenizers` definition."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TokenizerSettings:
    """Every field is plain JSON."""

    vocab_size: int
    byte_level: bool  # tokens are written in GPT-2's byte alphabet, not in SentencePiece's way
    space_prefix: bool  # encoding puts a space before the text, and decoding takes it off
    special_tokens: dict[str, str]  # by the names that templates use, such as "bos_token"
    special_token_ids: dict[str, int]
    stop_token_ids: list[int]
    chat_templates: dict[str, str]  # by name: "default", "tool_use"...
    chat_needs_bos: bool = False  # even if the template prints none
    padding_side: str = "left"
    unused_ids: list[int] = field(default_factory=list)  # fillers, which stand for no text
    infill_token_ids: dict[str, int] = field(default_factory=dict)  # by the roles of `infill_tokens.py`
    continuation: str = ""  # in WordPiece, what marks a token that does not begin a word


def added_token(token_id: int, text: str, special: bool, rstrip: bool = False) -> dict[str, Any]:
    """The definition of a token that is cut out of the text before anything else happens to it."""
    flags = {"single_word": False, "lstrip": False, "rstrip": rstrip, "normalized": False, "special": special}
    return {"id": token_id, "content": text, **flags}


def token_text(token: object) -> str | None:
    """A Hugging Face config gives a token as its text or as such a definition."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
