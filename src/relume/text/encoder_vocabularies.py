"""The two kinds of tokenizer that encoders have, as `tokenizers` defines them: BERT's WordPiece, and Unigram."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any

import numpy as np

CONTINUATION = "##"  # marks a WordPiece token that does not begin a word
_LONGEST_WORD = 100  # characters. BERT reads a longer one as unknown


def word_piece_text(stored: str, is_special: bool) -> str:
    """A GGUF marks the tokens that begin a word instead, as SentencePiece does. Early ones leave out `[unused0]`."""
    if is_special or (stored.startswith("[") and stored.endswith("]")):
        return stored
    return stored[1:] if stored.startswith("▁") and stored != "▁" else CONTINUATION + stored


def word_piece(ids: dict[str, int], unknown: str, lowercase: bool, strip_accents: bool) -> dict[str, Any]:
    cleaning = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    return {
        "normalizer": cleaning | {"strip_accents": strip_accents, "lowercase": lowercase},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": CONTINUATION, "cleanup": False},
        "model": {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": CONTINUATION,
            "max_input_chars_per_word": _LONGEST_WORD,
            "vocab": ids,
        },
    }


def unigram(
    pieces: Sequence[tuple[str, float]], unknown_id: int, character_map: bytes, space_prefix: bool, trims: bool
) -> dict[str, Any]:
    """With `trims`, a run of spaces counts as one, and those at a text's ends as none."""
    if not np.isfinite([score for _, score in pieces]).all():
        raise ValueError("a token's score is not a finite number")
    steps: list[dict[str, Any]] = []
    if character_map:
        _check_character_map(character_map)
        steps.append({"type": "Precompiled", "precompiled_charsmap": b64encode(character_map).decode()})
    if trims:
        steps.append({"type": "Strip", "strip_left": True, "strip_right": True})
        steps.append({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "})
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always" if space_prefix else "never"}
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "model": {"type": "Unigram", "unk_id": unknown_id, "vocab": pieces},
    }


def without_spelt_control_tokens(definition: dict[str, Any]) -> list[tuple[str, float]]:
    """A Unigram's pieces. Files give `</s>` the best score of all, so plain text that spells it would become it."""
    pieces = definition["model"]["vocab"]
    control = {token["content"] for token in definition["added_tokens"] if token["special"]}
    worst = min(-1.0, *(score for _, score in pieces))
    return [(text, worst * (len(text) + 1) if text in control else score) for text, score in pieces]


def _check_character_map(data: bytes) -> None:
    """It is a size, a double-array trie of that size, and texts. `tokenizers` panics if a link leads outside it."""
    size = int.from_bytes(data[:4], "little")
    if size and size % 1024 == 0 and 4 + size <= len(data):
        units, texts = np.frombuffer(data, "<u4", size // 4, 4).astype(np.int64), data[4 + size :]
        children = np.arange(len(units)) ^ ((units >> 10) << ((units & 512) >> 6))
        is_leaf, text_starts = units >= 2**31, units - 2**31
        if np.where(is_leaf, text_starts < len(texts), children < len(units)).all():
            texts.decode()
            return
    raise ValueError("its precompiled_charsmap is cut off or is no character map")
