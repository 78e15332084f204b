"""Rearranges the bits of a codebook type's blocks, at the same size, as csrc/kernels/codebook_blocks.h reads them.

A block becomes `d` and then 32-bit words: the indices' low bytes, their high bits, the signs and the scales.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume.formats.codebooks import CODEBOOKS, Codebook, take_apart
from relume.formats.tensors import TensorType

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]

# The bit at which each of eight columns has its nibble in a word: byte i has columns i and 4 + i.
_NIBBLE_PLACES = np.array([0, 8, 16, 24, 4, 12, 20, 28], np.uint32)
_CODE_ZERO = 64


@cache
def kernel_codebook(stored_as: TensorType) -> Bytes:
    """The kernels' `Codebook`. It is never freed, so graphs may keep its address."""
    codebook = CODEBOOKS[stored_as]
    entries = (codebook.ranks << _NIBBLE_PLACES[: codebook.width]).sum(1, np.uint32)
    bits = 16 // codebook.width
    tables = entries, entries << bits, (entries | entries >> 16 << bits).astype(np.uint16)
    block = np.array([stored_as.gguf_id, stored_as.block_bytes], np.int32)
    return _side_by_side(_codes_of_nibbles(codebook).ravel(), np.array([codebook.unit], np.float32), block, *tables)


def _codes_of_nibbles(codebook: Codebook) -> NDArray[np.int8]:
    """For each eight of 32 columns. Ranks of two bits leave room for two signs, of which one is another eight's."""
    nibbles, places = np.arange(16), np.arange(4)[:, None]
    if codebook.width == 4:
        meanings = np.tile(nibbles, (4, 1))
    else:
        meanings = nibbles >> places // 2 * 2 & 3 | nibbles << places & 8
    return codebook.signed_levels[meanings] + np.int8(_CODE_ZERO)


def rearrange(rows: Bytes, stored_as: TensorType) -> Bytes:
    d, low, high, signs, scales = take_apart(rows, stored_as)
    if CODEBOOKS[stored_as].width == 4:
        low, high = _in_pairs(low), None if high is None else _in_pairs(high)
    fields: list[NDArray[Any]]
    match stored_as:
        case TensorType.IQ1_S if high is not None:
            fields = [low, _plane(high, 2), _plane(high >> 2, 1), _join(scales | signs[:, ::4] & 8, 4)]
        case TensorType.IQ1_M if high is not None:
            planes = _plane(high, 2), _plane(high >> 2, 1)
            fields = [
                _join(scales >> 2, 1),
                low,
                *planes,
                _join(signs[:, np.arange(32) ^ 3] & 1, 1),
                _join(scales & 3, 2),
            ]
        case TensorType.IQ2_XXS | TensorType.IQ3_XXS:
            fields = [low, _seven_signs(signs, scales)]
        case TensorType.IQ2_XS if high is not None:
            fields = [low, _plane(high, 1), _seven_signs(signs, scales[:, :8]), _join(scales[:, 8:], 4)]
        case TensorType.IQ2_S | TensorType.IQ3_S if high is not None:
            bits = 2 if stored_as is TensorType.IQ2_S else 1
            fields = [low, _plane(high, bits), _sign_words(signs), _join(scales, 4)]
    return _side_by_side(d, *fields).reshape(rows.shape)


def _in_pairs(indices: Bytes) -> Bytes:
    """Swap the middle two of every four, so that a word's even bytes are neighbours, and so are its odd ones."""
    words = np.ascontiguousarray(indices).view(np.uint32)
    difference = (words ^ words >> 8) & 0xFF00
    return (words ^ difference ^ difference << 8).view(np.uint8)


def _side_by_side(*fields: NDArray[Any]) -> Bytes:
    return np.concatenate([field.view(np.uint8) for field in fields], axis=-1)


def _join(values: NDArray[Any], bits: int) -> Bytes:
    """Consecutive values share a byte, the first in its lowest bits."""
    joined = np.zeros((len(values), values.shape[1] * bits // 8), np.uint8)
    for index in range(8 // bits):
        joined |= values[:, index :: 8 // bits] << bits * index
    return joined


def _plane(values: NDArray[Any], bits: int) -> Words:
    """The low bits of each byte. Consecutive words share one, byte by byte, the first in the lowest bits."""
    words = values.view(np.uint32) & np.uint32(0x01010101 * ((1 << bits) - 1))
    plane = np.zeros((len(words), words.shape[1] * bits // 8), np.uint32)
    for index in range(8 // bits):
        plane |= words[:, index :: 8 // bits] << bits * index
    return plane


def _sign_words(signs: Bytes) -> Words:
    """A word for 32 columns. The signs of each eight lie in their columns' nibbles, the first eight's highest."""
    words = np.zeros((len(signs), 8), np.uint32)
    for eight in range(4):
        words |= (_spread_signs() << 3 - eight).take(signs[:, eight::4])
    return words


def _seven_signs(signs: Bytes, scales: Bytes) -> Words:
    """The running parity of the signs, from nibble to nibble. The last is always 0, so a scale takes its place."""
    parities = _sign_words(signs)
    for distance in (4, 8, 16):
        parities ^= parities << distance
    parities |= scales.astype(np.uint32) << 28
    return parities


@cache
def _spread_signs() -> Words:
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    spread: Words = (bits << _NIBBLE_PLACES).sum(1, np.uint32)
    return spread
