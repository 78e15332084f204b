"""Encode several texts, or pairs of texts, into padded tensors."""

from typing import TYPE_CHECKING, Any

import numpy as np

from relume.text.settings import TokenizerSettings
from relume.types.errors import InputError
from relume.types.settings import brief, flag, integer, require
from relume.types.tensor import TokenizedInputs

if TYPE_CHECKING:
    from relume.text.codec import Codec

OPTIONS = ("add_special_tokens", "pad_to_max_length", "max_length", "padding_side", "truncation")


def encode_batch(
    codec: "Codec",
    settings: TokenizerSettings,
    prompts: object,
    add_special_tokens: bool = True,
    pad_to_max_length: bool = False,
    max_length: int | None = None,
    padding_side: str | None = None,
    truncation: bool = False,
) -> TokenizedInputs:
    side = settings.padding_side if padding_side is None else padding_side
    require(side in ("left", "right"), f"padding_side must be 'left' or 'right', not {brief(side)}")
    if max_length is None:
        require(not (pad_to_max_length or truncation), "pad_to_max_length and truncation need max_length; give it")
    else:
        max_length = integer("max_length", max_length, least=1)
    framed, most = flag("add_special_tokens", add_special_tokens), max_length if truncation else None
    rows = [codec.encode(texts, framed, most) for texts in _rows(prompts)]
    length = max(map(len, rows), default=0)
    if max_length and length > max_length:
        raise InputError(f"a text has {length} tokens but max_length is {max_length}; raise it or pass truncation=True")
    if max_length and pad_to_max_length:
        length = max_length
    special = settings.special_token_ids
    ids = np.full((len(rows), length), special.get("pad_token", special.get("eos_token", 0)), np.int64)
    mask = np.zeros_like(ids)
    for index, row in enumerate(rows):
        span = slice(length - len(row), length) if side == "left" else slice(len(row))
        ids[index, span], mask[index, span] = row, 1
    return TokenizedInputs(ids, mask)


def pair_up(firsts: object, seconds: object) -> list[tuple[Any, Any]]:
    """A side with one text is paired with every text of the other."""
    left, right = _listed(firsts), _listed(seconds)
    if len(left) == 1:
        left *= len(right)
    if len(right) == 1:
        right *= len(left)
    if len(left) != len(right):
        raise InputError(f"cannot pair {len(left)} texts with {len(right)}; give as many of each, or one of either")
    return list(zip(left, right, strict=True))


def _rows(prompts: object) -> list[list[Any]]:
    return [list(item) if isinstance(item, list | tuple) and len(item) == 2 else [item] for item in _listed(prompts)]


def _listed(prompts: object) -> list[Any]:
    if not isinstance(prompts, str | list | tuple):
        raise InputError(f"prompts must be a text or a list of texts, not {brief(prompts)}")
    return [prompts] if isinstance(prompts, str) else list(prompts)
