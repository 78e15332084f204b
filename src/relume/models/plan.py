"""What a model needs from its files: enough to convert it, with no matrix read yet."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from relume.formats.tensors import TensorType
from relume.models.decoder import DecoderConfig


@dataclass(frozen=True, slots=True)
class SourceRows:
    """Consecutive rows of a matrix, all of one type, still in their file."""

    type: TensorType
    rows: int
    columns: int
    origin: NDArray[np.uint8]  # the file's bytes, flat
    interleaved_head: int = 0  # the size of heads whose rows are in GGUF's rope order; see `deinterleave`
    transposed: bool = False  # stored as (columns, rows); float types only

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """Rows as (rows, bytes a row): a view of the file, unless they must be rearranged."""
        if self.transposed:
            values = self.origin.view(f"u{self.type.block_bytes}").reshape(self.columns, self.rows)
            return np.ascontiguousarray(values[:, start:stop].T).view(np.uint8)
        rows = self.origin.reshape(self.rows, -1)
        if self.interleaved_head:
            return rows[deinterleave(self.rows, self.interleaved_head)[start:stop]]
        return rows[start:stop]

    def spent(self, start: int, stop: int) -> list[NDArray[np.uint8]]:
        """The file's bytes that a reader who goes in order is done with, once it has read these rows."""
        if stop == self.rows:
            return [self.origin]
        return [] if self.transposed or self.interleaved_head else [self.read(start, stop).ravel()]

    def section(self, start: int, rows: int) -> Self:
        """Some of the rows of a matrix that is not transposed."""
        size = self.type.row_bytes(self.columns)
        return replace(self, rows=rows, origin=self.origin[start * size : (start + rows) * size])


@dataclass(frozen=True, slots=True)
class ModelPlan:
    """A decoder's config and its weights, under the names that `Decoder` asks for."""

    config: DecoderConfig
    matrices: dict[str, list[SourceRows]]
    vectors: dict[str, NDArray[np.float32]]


def deinterleave(rows: int, head_size: int) -> NDArray[np.intp]:
    """The order that moves each head's rope pairs from rows (2i, 2i + 1) to rows (i, i + head_size / 2)."""
    return np.arange(rows).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()
