"""Matrices on a device: floats, or the planes that the Triton kernels read."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from relume.backends.backend import PackedRows
from relume.backends.torch.blocks import Blocks, expand, take_apart
from relume.backends.torch.products import held_as, suits_f16
from relume.formats.tensors import TensorType
from relume.types.errors import ModelError

PANEL_ROWS = 16
WORD_CODES = 8
_PIECE_VALUES = 1 << 24  # converted at once; bounds the memory that loading needs beside the weights
_FLOATS = {TensorType.F32: torch.float32, TensorType.F16: torch.float16, TensorType.BF16: torch.bfloat16}


class Planes(NamedTuple):
    """`Blocks`, each field as (panels, entries along a row, 16 rows), so that neighbouring threads read neighbours."""

    low: Tensor  # an int32 holds the low four bits of eight codes
    high: Tensor | None  # an integer of one, two or four bytes holds the rest of them
    scales: Tensor
    minima: Tensor | None
    group_scales: Tensor | None
    group_minima: Tensor | None


class Quantised(NamedTuple):
    planes: Planes
    zero: int
    shape: tuple[int, int]


DeviceRun: TypeAlias = Tensor | Quantised  # rows of one type
TorchMatrix: TypeAlias = Sequence[DeviceRun]


def float_matrix(parts: Sequence[PackedRows], device: torch.device) -> TorchMatrix:
    """One run of floats: the stored float type, or BF16 in place of codes, as far as the device can use those."""
    types = {held_as(_FLOATS.get(part.type, torch.bfloat16), device) for part in parts}
    matrix, longest_row = _floats(parts, types.pop() if len(types) == 1 else torch.float32, device)
    if matrix.dtype == torch.float16 and not suits_f16(longest_row):
        matrix, _ = _floats(parts, torch.float32, device)
    return [matrix]


def _floats(parts: Sequence[PackedRows], dtype: torch.dtype, device: torch.device) -> tuple[Tensor, float]:
    """With the length of the longest row, if `dtype` is F16."""
    matrix = torch.empty(sum(part.rows for part in parts), parts[0].columns, dtype=dtype, device=device)
    done, longest_row = 0, 0.0
    for part in parts:
        for data in _pieces(part, torch.device("cpu")):  # not every device can shift bytes
            values = data.view(_FLOATS[part.type]) if part.type.is_float else expand(take_apart(data, part.type))
            values = values.reshape(len(data), -1)
            if dtype == torch.float16:
                longest_row = max(longest_row, float(torch.linalg.vector_norm(values.float(), dim=1).max()))
            matrix[done : done + len(data)] = values.to(dtype)
            done += len(data)
    return matrix, longest_row


def quantised_matrix(parts: Sequence[PackedRows], device: torch.device) -> TorchMatrix:
    """Runs that keep their codes."""
    runs: list[DeviceRun] = []
    for is_float, group in groupby(parts, lambda part: part.type.is_float):
        alike = list(group)
        runs += float_matrix(alike, device) if is_float else [_quantised(part, device) for part in alike]
    return runs


def _quantised(part: PackedRows, device: torch.device) -> Quantised:
    pieces = []
    for data in _pieces(part, device):
        padded = torch.cat([data, data.new_zeros(-len(data) % PANEL_ROWS, data.shape[1])])
        blocks = take_apart(padded, part.type)
        pieces.append(_planes(blocks, len(padded) // PANEL_ROWS))
    planes = (None if same[0] is None else torch.cat(same) for same in zip(*pieces, strict=True))
    return Quantised(Planes._make(planes), blocks.zero, (part.rows, part.columns))


def _planes(blocks: Blocks, panels: int) -> Planes:
    low, high = _words(blocks.codes & 15, 4), _words(blocks.codes >> 4, blocks.bits - 4) if blocks.bits > 4 else None
    fields = low, high, blocks.scales, blocks.minima, blocks.group_scales, blocks.group_minima
    return Planes._make(
        None if field is None else field.reshape(panels, PANEL_ROWS, -1).transpose(1, 2).contiguous()
        for field in fields
    )


def _words(fields: Tensor, bits: int) -> Tensor:
    """Eight fields to an integer, the first in its lowest bits."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=fields.device)
    packed = (fields.reshape(-1, len(shifts)) << shifts).sum(1, dtype=torch.uint8)
    return packed.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[bits])


def _pieces(part: PackedRows, device: torch.device) -> Iterator[Tensor]:
    """The stored bytes, some whole panels at a time."""
    row_bytes = part.type.row_bytes(part.columns)
    if part.columns % part.type.block_values or not 0 < part.data.size == part.rows * row_bytes:
        raise ModelError(f"{part.data.size} bytes are no {part.rows} x {part.columns} {part.type.name} matrix")
    rows = part.data.reshape(part.rows, row_bytes)
    step = max(1, _PIECE_VALUES // (part.columns * PANEL_ROWS)) * PANEL_ROWS
    for first in range(0, part.rows, step):
        yield torch.tensor(rows[first : first + step], device=device)
