"""Matrices that are still in their files, read a range of rows at a time.

A format whose matrices are not plain rows of a `TensorType`, such as codes with their scales in another tensor, adds a
subclass that builds those rows as they are asked for.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from relume.formats.tensors import StoredTensor, TensorType

Bytes = NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class SourceRows(ABC):
    """Consecutive rows of a matrix, all of one type."""

    type: TensorType  # of what `read` gives
    rows: int
    columns: int

    @property
    def expanded(self) -> bool:
        """Whether they are floats only for lack of a type that holds their codes."""
        return False

    def read(self, start: int = 0, stop: int | None = None) -> Bytes:
        """As (rows, bytes a row), which may be a view of the file. Several threads may read at once."""
        return self._read(start, self.rows if stop is None else stop)

    @abstractmethod
    def _read(self, start: int, stop: int) -> Bytes: ...

    @abstractmethod
    def spent(self, start: int, stop: int) -> list[Bytes]:
        """The files' bytes that a reader who goes in order is done with, once it has read these rows."""

    def section(self, start: int, rows: int) -> "SourceRows":
        return _Section(self.type, rows, self.columns, self, start)

    def transposed(self, matrices: int) -> "SourceRows":
        """Of floats: the rows are those of so many matrices, and each of them is transposed."""
        return _Transposed(self.type, matrices * self.columns, self.rows // matrices, self)

    def deinterleaved(self, head_size: int) -> "SourceRows":
        """With each head's rows in the order of `deinterleave`."""
        return _Deinterleaved(self.type, self.rows, self.columns, self, head_size)


@dataclass(frozen=True, slots=True)
class StoredRows(SourceRows):
    """Rows that lie in the file as they are."""

    origin: Bytes  # flat

    def _read(self, start: int, stop: int) -> Bytes:
        return self.origin.reshape(self.rows, -1)[start:stop]

    def spent(self, start: int, stop: int) -> list[Bytes]:
        # All of it at the end, because reading a page maps its neighbours again.
        return [self.origin if stop == self.rows else self._read(start, stop).ravel()]

    def section(self, start: int, rows: int) -> SourceRows:
        return StoredRows(self.type, rows, self.columns, self._read(start, start + rows).ravel())


@dataclass(frozen=True, slots=True)
class _Transposed(SourceRows):
    stored: SourceRows

    def _read(self, start: int, stop: int) -> Bytes:
        height = self.stored.columns
        values = np.empty((stop - start, self.columns), f"u{self.type.block_bytes}")
        for matrix in range(start // height, -(-stop // height)):
            whole = self.stored.read(matrix * self.columns, (matrix + 1) * self.columns).view(values.dtype).T
            top = matrix * height
            first, end = max(start, top), min(stop, top + height)
            values[first - start : end - start] = whole[first - top : end - top]
        return values.view(np.uint8)

    def spent(self, start: int, stop: int) -> list[Bytes]:
        first, end = start // self.stored.columns, stop // self.stored.columns
        return self.stored.spent(first * self.columns, end * self.columns) if first < end else []


@dataclass(frozen=True, slots=True)
class _Section(SourceRows):
    whole: SourceRows
    first: int

    def _read(self, start: int, stop: int) -> Bytes:
        return self.whole.read(self.first + start, self.first + stop)

    def spent(self, start: int, stop: int) -> list[Bytes]:
        return self.whole.spent(self.first + start, self.first + stop)


@dataclass(frozen=True, slots=True)
class _Deinterleaved(SourceRows):
    interleaved: SourceRows
    head_size: int

    def _read(self, start: int, stop: int) -> Bytes:
        first, end = start - start % self.head_size, stop + -stop % self.head_size  # whole heads
        order = deinterleave(end - first, self.head_size)
        return self.interleaved.read(first, end)[order[start - first : stop - first]]

    def spent(self, start: int, stop: int) -> list[Bytes]:
        return self.interleaved.spent(start - start % self.head_size, stop - stop % self.head_size)


def rows_of(tensor: StoredTensor) -> SourceRows:
    """The last dimension is the columns."""
    return tensor.built or StoredRows(tensor.type, math.prod(tensor.shape[:-1]), tensor.shape[-1], tensor.data)


def deinterleave(rows: int, head_size: int) -> NDArray[np.intp]:
    """The order that moves each head's rope pairs from rows (2i, 2i + 1) to rows (i, i + head_size / 2)."""
    return np.arange(rows).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()
