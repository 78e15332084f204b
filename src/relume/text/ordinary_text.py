"""Special tokens that are really ordinary text, as when a model's pad token is "!", the token with id 0.

As control tokens they would be barred from messages and hidden in answers.
"""

import re
from typing import Any

from relume.text.settings import TokenizerSettings
from relume.text.spelling import spelt_bytes

_BRACKETED = re.compile(r"[<\[].*[>\]]", re.DOTALL)


def looks_like_markup(text: str) -> bool:
    return bool(_BRACKETED.search(text))


def without_false_control_tokens(definition: dict[str, Any], settings: TokenizerSettings) -> list[dict[str, Any]]:
    """The definition's added tokens, of which only the real control tokens are still special."""
    added, model = definition["added_tokens"], definition["model"]
    vocabulary = model["vocab"] if isinstance(model["vocab"], dict) else dict(model["vocab"])  # Unigram's is pairs
    special = {token["content"] for token in added if token["special"]}
    ordinary = _needed_by_plain_text({text for text in special if text in vocabulary}, model, settings.byte_level)
    ordinary |= special & _lone_padding_character(settings)
    kept = []
    for token in added:
        text = token["content"]
        if text not in ordinary:
            kept.append(token)
        elif _can_be_cut_out(text, settings) or text not in vocabulary:
            kept.append(token | {"special": False})
    return kept


def _needed_by_plain_text(tokens: set[str], model: dict[str, Any], byte_level: bool) -> set[str]:
    """A byte's token, or a word that the vocabulary has learnt."""
    needed = {text for text in tokens if len(spelt_bytes(text, byte_level)) == 1}
    # Converters also make up merges for real control tokens, such as "<" and "s>".
    if words := {text for text in tokens - needed if not looks_like_markup(text)}:
        merges = model.get("merges", ())
        needed |= words & {merge.replace(" ", "") if isinstance(merge, str) else "".join(merge) for merge in merges}
    return needed


def _lone_padding_character(settings: TokenizerSettings) -> set[str]:
    """No message could hold a control token of one character, and one that only pads controls nothing."""
    pad, ids = settings.special_tokens.get("pad_token", ""), settings.special_token_ids
    only_pads = ids.get("pad_token") not in (ids.get("bos_token"), *settings.stop_token_ids)
    return {pad} if len(pad) == 1 and only_pads else set()


def _can_be_cut_out(text: str, settings: TokenizerSettings) -> bool:
    """transformers and llama.cpp cut it out of a text first. That is followed, unless it would change the text."""
    if any(map(str.isdigit, text)):
        return False  # it would also be cut out of the marks that `ControlTokens` puts in messages
    return spelt_bytes(text, settings.byte_level) == text.encode() and not settings.space_prefix
