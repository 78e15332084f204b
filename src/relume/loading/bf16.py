"""Finds the F16 matrices that BF16 holds exactly, as most do that were made from a BF16 model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from relume.formats.rows import Bytes, SourceRows
from relume.formats.tensors import TensorType
from relume.loading.pieces import PIECE_BYTES


@dataclass(frozen=True, slots=True)
class _AsBF16(SourceRows):
    halves: SourceRows

    def _read(self, start: int, stop: int) -> Bytes:
        return _bf16_bits().take(self.halves.read(start, stop).view(np.uint16)).view(np.uint8)

    def spent(self, start: int, stop: int) -> list[Bytes]:
        return self.halves.spent(start, stop)


def as_bf16_where_exact(
    matrices: Mapping[str, Sequence[SourceRows]], release: Callable[[Bytes], None]
) -> dict[str, Sequence[SourceRows]]:
    """No weight changes its value. Reading a matrix stops at its first that would."""
    result = dict(matrices)
    for name, parts in matrices.items():
        if all(part.type is TensorType.F16 and _fits(part, release) for part in parts):
            result[name] = [_AsBF16(TensorType.BF16, part.rows, part.columns, part) for part in parts]
    return result


def _fits(part: SourceRows, release: Callable[[Bytes], None]) -> bool:
    step = max(1, PIECE_BYTES // part.type.row_bytes(part.columns))
    for start in range(0, part.rows, step):
        stop = min(start + step, part.rows)
        halves = part.read(start, stop).view(np.uint16)
        # F16 has three more bits than BF16. Only a tiny value can use them and still fit.
        fits = not (_float32_bits()[halves[halves & 7 != 0]] & 0xFFFF).any()
        for data in part.spent(start, stop):
            release(data)
        if not fits:
            return False
    return True


@cache
def _float32_bits() -> NDArray[np.uint32]:
    """For each F16."""
    with np.errstate(invalid="ignore"):
        return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32).view(np.uint32)


@cache
def _bf16_bits() -> NDArray[np.uint16]:
    return (_float32_bits() >> 16).astype(np.uint16)
