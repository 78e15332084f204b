"""Lays weights out for the kernels: panels of 16 rows, in which a SIMD lane is a row.

A block keeps its bits, so packing is lossless and needs no more room than the file.
Each field is interleaved over the 16 rows, a unit at a time. csrc/kernels/blocks.h reads the result.
"""

import numpy as np
from numpy.typing import NDArray

from relume.backends.cpu.codebooks import rearrange
from relume.formats.codebooks import CODEBOOKS
from relume.formats.tensors import TensorType

LAYOUT = "cpu-2"
PANEL_ROWS = 16
FLOAT_COLUMNS = 16  # rows of floats are padded to a multiple of this

# A block as runs of (bytes a unit, units).
_FIELDS = {
    TensorType.F32: [(4, FLOAT_COLUMNS)],
    TensorType.F16: [(2, FLOAT_COLUMNS)],
    TensorType.BF16: [(4, FLOAT_COLUMNS // 2)],
    TensorType.Q4_0: [(2, 1), (4, 4)],
    TensorType.Q4_1: [(2, 2), (4, 4)],
    TensorType.Q5_0: [(2, 1), (4, 5)],
    TensorType.Q5_1: [(2, 2), (4, 5)],
    TensorType.Q8_0: [(2, 1), (4, 8)],
    TensorType.Q2_K: [(4, 20), (2, 2)],
    TensorType.Q3_K: [(4, 27), (2, 1)],
    TensorType.Q4_K: [(2, 2), (4, 35)],
    TensorType.Q5_K: [(2, 2), (4, 43)],
    TensorType.Q6_K: [(4, 52), (2, 1)],
    TensorType.IQ1_S: [(2, 1), (4, 12)],
    TensorType.IQ1_M: [(2, 2), (4, 13)],
    TensorType.IQ2_XXS: [(2, 1), (4, 16)],
    TensorType.IQ2_XS: [(2, 1), (4, 18)],
    TensorType.IQ2_S: [(2, 1), (4, 20)],
    TensorType.IQ3_XXS: [(2, 1), (4, 24)],
    TensorType.IQ3_S: [(2, 1), (4, 27)],
    TensorType.IQ4_NL: [(2, 1), (4, 4)],
    TensorType.IQ4_XS: [(2, 2), (4, 33)],
    TensorType.MXFP4: [(1, 1), (4, 4)],
    TensorType.Q4_Z16: [(2, 1), (1, 1), (4, 2)],
    TensorType.Q4_Z64: [(2, 1), (1, 1), (4, 8)],
    TensorType.Q4_Z128: [(2, 1), (1, 1), (4, 16)],
    TensorType.Q8_Z64: [(2, 1), (1, 1), (4, 16)],
}
_BLOCK_BYTES = {stored_as: sum(unit * count for unit, count in runs) for stored_as, runs in _FIELDS.items()}


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def packed_size(stored_as: TensorType, rows: int, columns: int) -> int:
    return round_up(rows, PANEL_ROWS) * round_up(stored_as.row_bytes(columns), _BLOCK_BYTES[stored_as])


def pack(stored_as: TensorType, rows: NDArray[np.uint8], out: NDArray[np.uint8]) -> None:
    if stored_as in CODEBOOKS:
        rows = rearrange(rows, stored_as)
    block_bytes = _BLOCK_BYTES[stored_as]
    padding = [(0, -rows.shape[0] % PANEL_ROWS), (0, -rows.shape[1] % block_bytes)]
    rows = np.pad(rows, padding) if np.any(padding) else np.ascontiguousarray(rows)
    source = rows.reshape(-1, PANEL_ROWS, rows.shape[1] // block_bytes, block_bytes)
    target = out.reshape(len(source), -1, block_bytes * PANEL_ROWS)
    start = 0
    for unit, count in _FIELDS[stored_as]:
        end = start + unit * count
        field = target[..., start * PANEL_ROWS : end * PANEL_ROWS].view(f"<u{unit}")
        field = field.reshape(*field.shape[:2], count, PANEL_ROWS)
        field[...] = source[..., start:end].view(f"<u{unit}").transpose(0, 2, 3, 1)
        if unit == 4 and stored_as in (TensorType.Q5_0, TensorType.Q5_1):
            field[:, :, 0] = _spread_high_bits(field[:, :, 0])
        start = end


def _spread_high_bits(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Move bit 4 * line + i to bit `line` of byte i, so that a shift and a mask get a line's four."""
    spread = np.zeros_like(words)
    for line in range(8):
        spread |= ((words >> 4 * line & 15) * 0x00204081 & 0x01010101) << line
    return spread
