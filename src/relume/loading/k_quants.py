"""Float rows to Q4_K, Q5_K, Q6_K or Q5_0 blocks. csrc/block_fit.cpp finds their numbers, which are packed here."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from relume.formats.tensors import TensorType

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

LARGEST_WEIGHT = 500_000  # that every type here can reach with an F16 scale


class _Format(NamedTuple):
    """As `Format` in block_fit.h."""

    groups: int
    group_size: int
    lowest_code: int
    highest_code: int
    highest_scale: int


_FORMATS = {
    TensorType.Q4_K: _Format(8, 32, 0, 15, 63),
    TensorType.Q5_K: _Format(8, 32, 0, 31, 63),
    TensorType.Q6_K: _Format(16, 16, -32, 31, 127),
    TensorType.Q5_0: _Format(1, 32, -16, 15, 1),
}


def fit_blocks(values: Floats, target: TensorType) -> Bytes:
    """As (blocks, bytes a block). No value may be NaN or beyond `LARGEST_WEIGHT`."""
    from relume.backends.cpu import _native  # all else that the PyTorch back end loads works without it

    form, count = _FORMATS[target], values.size // target.block_values
    units = np.empty((count, 2), np.float32)
    factors = np.empty((count, 2 * form.groups), np.int8)
    codes = np.empty((count, target.block_values), np.uint8)
    _native.fit_blocks(form, np.ascontiguousarray(values), units, factors, codes)

    halves = units.astype(np.float16).view(np.uint8)
    scales, minima = np.hsplit(factors.view(np.uint8), 2)
    low, high = codes & np.uint8(15), codes >> np.uint8(4)
    if target is TensorType.Q4_K:
        fields = [halves, _six_bits(scales, minima), _fold(low, bits=4, run=32)]
    elif target is TensorType.Q5_K:
        fields = [
            halves,
            _six_bits(scales, minima),
            _fold(high, bits=1, run=32),
            _fold(low, bits=4, run=32),
        ]
    elif target is TensorType.Q6_K:
        fields = [_fold(low, bits=4, run=64), _fold(high, bits=2, run=32), scales, halves[:, :2]]
    else:
        fifth_bits = np.packbits(high, bitorder="little").reshape(count, -1)
        fields = [halves[:, :2], fifth_bits, _fold(low, bits=4, run=16)]
    return np.hstack(fields)


def _fold(codes: Bytes, bits: int, run: int) -> Bytes:
    """Consecutive runs of codes share one run of bytes, the first in the lowest bits."""
    runs = codes.reshape(len(codes), -1, 8 // bits, run)
    folded = runs[:, :, 0].copy()
    for index in range(1, 8 // bits):
        folded |= runs[:, :, index] * np.uint8(1 << bits * index)
    return folded.reshape(len(codes), -1)


def _six_bits(scales: Bytes, minima: Bytes) -> Bytes:
    """The first four of each have a byte. The other four have a nibble, and the top two bits of those bytes."""
    firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, minima)]
    return np.hstack([*firsts, scales[:, 4:] & 15 | minima[:, 4:] << 4], dtype=np.uint8)
