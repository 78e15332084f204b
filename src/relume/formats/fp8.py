"""FP8 E4M3 weights with a scale for each block or tensor. Each product becomes the nearest BF16."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume.formats.files import quoted
from relume.formats.rows import Bytes, SourceRows
from relume.formats.tensors import FLOAT_TYPES, Entry, StoredTensor, TensorType, to_float32
from relume.types.errors import ModelError

# Endings of a weight's name. Whichever it has, its scales multiply.
_SCALES = ("_scale_inv", "_scale")
_SHARD = re.compile(r"shard_\d+\.")
# These say how a GPU rounds activations to FP8, which is not done here.
_ACTIVATION_SCALES = ("activation_scale", ".input_scale")


@dataclass(frozen=True, slots=True)
class _Fp8Rows(SourceRows):
    codes: Bytes  # (matrices, rows, columns)
    scales: Entry
    grid: NDArray[np.uint8]  # the scales' bytes, as (matrices, blocks down, blocks across, bytes a scale)
    block: tuple[int, int]

    def _read(self, start: int, stop: int) -> Bytes:
        height, (block_rows, block_columns) = self.codes.shape[1], self.block
        tables_of_columns = np.arange(self.columns) // block_columns * 256
        values = np.empty((stop - start, self.columns), np.uint16)
        done = 0
        while done < len(values):  # rows that share their scales at a time
            matrix, row = divmod(start + done, height)
            count = min(len(values) - done, height - row, block_rows - row % block_rows)
            scales = _widen_scales(np.ascontiguousarray(self.grid[matrix, row // block_rows]), self.scales.dtype)
            with np.errstate(over="ignore", invalid="ignore"):
                tables = _nearest_bf16(scales * _e4m3_values())
            values[done : done + count] = tables.take(self.codes[matrix, row : row + count] + tables_of_columns)
            done += count
        return values.view(np.uint8)

    def spent(self, start: int, stop: int) -> list[Bytes]:
        if stop == self.rows:
            return [self.codes, self.scales.data]
        return [self.codes.reshape(self.rows, -1)[start:stop]] if self.codes.flags.c_contiguous else []

    def transposed(self, matrices: int) -> SourceRows:
        if matrices != len(self.codes):
            return SourceRows.transposed(self, matrices)
        codes, grid = self.codes.swapaxes(1, 2), self.grid.swapaxes(1, 2)
        return _Fp8Rows(self.type, matrices * self.columns, codes.shape[2], codes, self.scales, grid, self.block[::-1])


def join_fp8(entries: dict[str, Entry], settings: Mapping[str, Any]) -> list[StoredTensor]:
    block = _read_block_size(settings)
    for name in [name for name in entries if name.endswith(_ACTIVATION_SCALES)]:
        del entries[name]
    tensors, used = [], set[str]()
    for codes in [entry for entry in entries.values() if entry.dtype == "F8_E4M3"]:
        owners = codes.name, _SHARD.sub("", codes.name)  # a table's shards may share one scale
        scales = next((name + ending for name in owners for ending in _SCALES if name + ending in entries), None)
        if scales is None:
            raise codes.unfit(f"has no {quoted(codes.name + _SCALES[0])} beside it")
        tensors.append(_join(codes, entries[scales], block))
        used |= {codes.name, scales}
    for name in used:
        del entries[name]
    return tensors


def _read_block_size(settings: Mapping[str, Any]) -> tuple[int, int] | None:
    match size := settings.get("weight_block_size", [128, 128]):
        case None:
            return None
        case [int(rows), int(columns)] if 0 < rows < 2**31 and 0 < columns < 2**31:
            return rows, columns
    raise ModelError(f"config.json sets weight_block_size to {quoted(size)}, not to two sizes or null; mend it")


def _join(codes: Entry, scales: Entry, block: tuple[int, int] | None) -> StoredTensor:
    if not codes.holds_bytes("F8_E4M3") or len(codes.shape) < 2:
        raise codes.unfit(f"has shape {codes.shape} and {codes.data.size:,} bytes, which is no FP8 matrix")
    if not (scales.dtype in FLOAT_TYPES and scales.data.size) and not scales.holds_bytes("U8", "F8_E8M0"):
        raise scales.unfit(f"is {scales.dtype} with shape {scales.shape}, not scales in F32, F16, BF16 or E8M0")
    *stack, rows, columns = codes.shape
    matrices = math.prod(stack)
    block = _block_of(codes, scales, block)
    grid = scales.data.reshape(matrices, math.ceil(rows / block[0]), math.ceil(columns / block[1]), -1)
    built = _Fp8Rows(
        TensorType.BF16, matrices * rows, columns, codes.data.reshape(-1, rows, columns), scales, grid, block
    )
    return StoredTensor(codes.name, built.type, codes.shape, codes.data, built)


def _block_of(codes: Entry, scales: Entry, stated: tuple[int, int] | None) -> tuple[int, int]:
    """The rows and columns that share a scale. Blocks at the far edges may be smaller."""
    *stack, rows, columns = codes.shape
    block_rows, block_columns = stated or (rows, columns)
    across = math.ceil(columns / block_columns)
    expected = (*stack, math.ceil(rows / block_rows), across)
    if scales.shape == expected:
        return block_rows, block_columns
    if math.prod(scales.shape) == math.prod(stack) and scales.shape[: len(stack)] == tuple(stack):
        return rows, columns
    if stack and scales.shape == (*stack, 2, across) and rows % 2 == 0 and rows <= block_rows:
        return rows // 2, block_columns  # an expert's gate and up never share a scale
    raise scales.unfit(f"has shape {scales.shape}, not the {expected} that weight_block_size gives")


def _widen_scales(data: Bytes, dtype: str) -> NDArray[np.float32]:
    if dtype in FLOAT_TYPES:
        return to_float32(data, FLOAT_TYPES[dtype])
    with np.errstate(over="ignore"):
        return np.ldexp(np.float32(1), data.astype(np.int32) - 127)


def _nearest_bf16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Ties go to even."""
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16)


@cache
def _e4m3_values() -> NDArray[np.float32]:
    """For each byte: a sign, four bits of exponent and three of fraction. There is no infinity."""
    exponents, fractions = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(np.where(exponents, 8 + fractions, fractions), np.maximum(exponents, 1) - 10)
    sizes[127] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)
