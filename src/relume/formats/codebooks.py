"""The IQ1, IQ2 and IQ3 types, in which an index names four or eight weights in a codebook. All come apart alike:

weight = d * unit * (2 * scale + 1) * level, where the entry gives the level's rank and a sign bit its row
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relume.formats import codebook_entries
from relume.formats.tensors import TensorType

Bytes = NDArray[np.uint8]

_NIBBLE_SHIFTS = np.array([0, 4, 8, 12], np.uint16)


@dataclass(frozen=True)
class Codebook:
    entries: str
    width: int  # the weights in an entry
    unit: float
    levels: tuple[int, ...]
    levels_with_sign: tuple[int, ...] = ()  # if they are not just the negatives

    @cached_property
    def ranks(self) -> Bytes:
        """As (entries, width)."""
        bits = 16 // self.width
        return _fields(np.frombuffer(bytes.fromhex(self.entries), ">u2")[:, None], bits, self.width)

    @cached_property
    def signed_levels(self) -> NDArray[np.int8]:
        """Sixteen, by rank + 8 * sign bit."""
        levels = np.zeros((2, 8), np.int8)
        levels[:, : len(self.levels)] = self.levels, self.levels_with_sign or [-level for level in self.levels]
        return levels.ravel()


# IQ1's weights are -1, 0 or 1, plus an eighth or, with the sign bit, minus one.
_IQ1 = Codebook(codebook_entries.IQ1, 8, 1 / 8, (-7, 1, 9), (-9, -1, 7))
CODEBOOKS = {
    TensorType.IQ1_S: _IQ1,
    TensorType.IQ1_M: _IQ1,
    TensorType.IQ2_XXS: Codebook(codebook_entries.IQ2_XXS, 8, 1 / 8, (8, 25, 43)),
    TensorType.IQ2_XS: Codebook(codebook_entries.IQ2_XS, 8, 1 / 8, (8, 25, 43)),
    TensorType.IQ2_S: Codebook(codebook_entries.IQ2_S, 8, 1 / 8, (8, 25, 43)),
    TensorType.IQ3_XXS: Codebook(codebook_entries.IQ3_XXS, 4, 1 / 2, (2, 6, 10, 14, 18, 22, 26, 31)),
    TensorType.IQ3_S: Codebook(codebook_entries.IQ3_S, 4, 1, (1, 3, 5, 7, 9, 11, 13, 15)),
}


class CodedBlocks(NamedTuple):
    """Each field has a row for each block of 256 weights."""

    d: NDArray[np.float16]
    low: Bytes  # each index's low eight bits
    high: Bytes | None  # and its others
    signs: Bytes  # a bit for each weight
    scales: Bytes  # one for each 16 or 32 weights


def take_apart(data: Bytes, stored_as: TensorType) -> CodedBlocks:
    """`data` is whole blocks, as GGUF stores them."""
    b = data.reshape(-1, stored_as.block_bytes)

    def words(start: int, end: int, dtype: str) -> NDArray[Any]:
        return np.ascontiguousarray(b[:, start:end]).view(dtype)

    d = words(0, 2, "<f2")
    match stored_as:
        case TensorType.IQ1_S:
            rest = words(34, 50, "<u2")
            top = (rest >> 12).astype(np.uint8)
            return CodedBlocks(d, b[:, 2:34], _fields(rest, 3, 4), (top >> 3).repeat(4, axis=1) * 255, top & 7)
        case TensorType.IQ1_M:
            rest, scales = _fields(b[:, 32:48], 4, 2), words(48, 56, "<u2")
            d = (scales >> 12 << _NIBBLE_SHIFTS).sum(1, np.uint16, keepdims=True).view(np.float16)
            return CodedBlocks(d, b[:, :32], rest & np.uint8(7), (rest >> 3) * 255, _fields(scales, 3, 4))
        case TensorType.IQ2_XXS:
            pairs = words(2, 66, "<u4")
            return CodedBlocks(d, pairs[:, ::2].copy().view(np.uint8), None, *_signs_and_scales(pairs[:, 1::2]))
        case TensorType.IQ2_XS:
            rest = b[:, 3:66:2]
            signs = _even_signs().take(rest >> 1)
            return CodedBlocks(d, b[:, 2:66:2], rest & np.uint8(1), signs, _fields(b[:, 66:], 4, 2))
        case TensorType.IQ2_S:
            return CodedBlocks(d, b[:, 2:34], _fields(b[:, 66:74], 2, 4), b[:, 34:66], _fields(b[:, 74:], 4, 2))
        case TensorType.IQ3_XXS:
            return CodedBlocks(d, b[:, 2:66], None, *_signs_and_scales(words(66, 98, "<u4")))
        case TensorType.IQ3_S:
            high = np.unpackbits(b[:, 66:74], axis=1, bitorder="little")
            return CodedBlocks(d, b[:, 2:66], high, b[:, 74:106], _fields(b[:, 106:], 4, 2))
    raise ValueError(f"{stored_as.name} has no codebook")


def levels_of(blocks: CodedBlocks, codebook: Codebook) -> NDArray[np.int8]:
    """Each weight's level, as (blocks, 256)."""
    indices = blocks.low if blocks.high is None else blocks.low | blocks.high.astype(np.uint16) << 8
    ranks = codebook.ranks.take(indices, axis=0).reshape(len(indices), -1)
    return codebook.signed_levels.take(ranks | np.unpackbits(blocks.signs, axis=1, bitorder="little") << 3)


def _fields(words: NDArray[Any], bits: int, count: int) -> Bytes:
    """Each word's `count` lowest fields, in its place."""
    fields = np.empty((*words.shape, count), np.uint8)
    for index in range(count):
        fields[..., index] = words >> bits * index & (1 << bits) - 1
    return fields.reshape(len(words), -1)


def _signs_and_scales(words: NDArray[np.uint32]) -> tuple[Bytes, Bytes]:
    return _even_signs().take(_fields(words, 7, 4)), (words >> 28).astype(np.uint8)


@cache
def _even_signs() -> Bytes:
    """For seven sign bits, all eight: an even number of them is set."""
    return np.array([seven | seven.bit_count() % 2 << 7 for seven in range(128)], np.uint8)
