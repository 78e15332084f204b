"""Cuts a plan's matrices into pieces of a few megabytes, each of which is read and packed on its own."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from relume.backends.backend import PACK_ROWS, Backend
from relume.formats.rows import SourceRows
from relume.formats.tensors import TensorType, to_float32
from relume.loading.k_quants import LARGEST_WEIGHT
from relume.loading.placement import Placement
from relume.loading.quantize import quantize
from relume.loading.recipe import PlannedWeights
from relume.loading.type_mix import target_types
from relume.types.errors import ModelError

PIECE_BYTES = 2 << 20


@dataclass(frozen=True, slots=True)
class Piece:
    """Rows `start` to `stop` of `source`, not read yet, and the bytes that they will take."""

    matrix: str
    source: SourceRows
    start: int
    stop: int
    target: TensorType
    offset: int
    size: int

    def pack(self, backend: Backend) -> NDArray[np.uint8]:
        rows = np.ascontiguousarray(self.source.read(self.start, self.stop))
        if self.target is not self.source.type:
            values = to_float32(rows, self.source.type)
            if self.target not in (TensorType.Q8_0, TensorType.Q4_0):  # whose scales keep a NaN or an infinity
                self._check_range(values)
            rows = quantize(values, self.target)
        packed = np.zeros(self.size, np.uint8)
        backend.pack(self.target, rows, packed)
        return packed

    def _check_range(self, values: NDArray[np.float32]) -> None:
        for extreme in (values.min(), values.max()):
            if not abs(extreme) <= LARGEST_WEIGHT:
                raise ModelError(
                    f"The matrix {self.matrix} has a weight of {extreme:g}, and {self.target.name} takes only numbers "
                    f"within ±{LARGEST_WEIGHT:,}. Download the model again, or leave out quantize."
                )


def cut(plan: PlannedWeights, placement: Placement, backend: Backend, quantization: str | None) -> Iterator[Piece]:
    """In the order of their offsets."""
    for name, parts in plan.matrices.items():
        offset = placement.matrices[name][0].start
        for part, target in zip(parts, target_types(plan, name, quantization), strict=True):
            step = max(1, PIECE_BYTES // (part.type.row_bytes(part.columns) * PACK_ROWS)) * PACK_ROWS
            for start in range(0, part.rows, step):
                stop = min(start + step, part.rows)
                size = backend.packed_size(target, stop - start, part.columns)
                yield Piece(name, part, start, stop, target, offset, size)
                offset += size
