"""What the CPU back end's ops work on. Each `words` is the matching struct in csrc/kernels."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relume.backends.backend import PackedRows
from relume.backends.cpu.codebooks import kernel_codebook
from relume.backends.cpu.packing import PANEL_ROWS, packed_size
from relume.formats.codebooks import CODEBOOKS
from relume.formats.tensors import TensorType
from relume.types.errors import ModelError

VALUE_BYTES = 4


def address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


class RowCount:
    """How many rows are in use. Kernels read it at each replay."""

    __slots__ = ("address", "capacity", "live")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.live = np.array([capacity], np.int32)
        self.address = address_of(self.live)


class Buffer:
    """Memory on loan. When the last rows in it are dropped, it goes back to `spare` for a later op's output."""

    __slots__ = ("address", "data", "spare")

    def __init__(self, data: NDArray[np.uint8], spare: list[NDArray[np.uint8]]) -> None:
        self.data, self.spare, self.address = data, spare, address_of(data)

    def __del__(self) -> None:
        self.spare.append(self.data)


@dataclass(slots=True)
class CpuRows:
    """Columns `first` to `first + width` of a buffer of 4-byte values."""

    buffer: Buffer
    count: RowCount
    stride: int
    width: int
    first: int = 0

    @property
    def words(self) -> tuple[int, ...]:
        return self.buffer.address + self.first * VALUE_BYTES, self.stride, self.width, self.count.address

    def columns(self, first: int, width: int) -> "CpuRows":
        return CpuRows(self.buffer, self.count, self.stride, width, self.first + first)

    def array(self, dtype: Any) -> NDArray[Any]:
        """A view of all the rows that there is room for."""
        whole: NDArray[Any] = self.buffer.data.view(dtype).reshape(-1, self.stride)
        return whole[:, self.first : self.first + self.width]


class CpuVector:
    __slots__ = ("address", "values")

    def __init__(self, values: NDArray[np.float32]) -> None:
        self.values = np.ascontiguousarray(values, np.float32).reshape(-1)
        self.address = address_of(self.values)

    def __len__(self) -> int:
        return len(self.values)


@dataclass(slots=True)
class PanelRun:
    """Rows of a matrix that one kernel call multiplies."""

    type: TensorType
    address: int
    first_row: int
    rows: int
    columns: int

    @property
    def words(self) -> tuple[int, ...]:
        codebook = (address_of(kernel_codebook(self.type)),) if self.type in CODEBOOKS else ()
        return self.address, self.rows, self.columns, *codebook

    def first(self, rows: int) -> "PanelRun":
        return replace(self, rows=rows)

    @property
    def end(self) -> int:
        return self.address + packed_size(self.type, self.rows, self.columns)


class CpuMatrix:
    def __init__(self, parts: Sequence[PackedRows]) -> None:
        self._parts = parts  # they own the memory
        self.rows, self.columns = 0, parts[0].columns
        self.bytes = sum(part.data.size for part in parts)
        self.runs: list[PanelRun] = []
        for part in parts:
            whole_blocks = part.columns == self.columns > 0 and part.columns % part.type.block_values == 0
            if not whole_blocks or part.data.size != packed_size(part.type, part.rows, part.columns):
                raise ModelError(f"{part.data.size} bytes are no {part.rows} x {self.columns} {part.type.name} matrix")
            address, last = address_of(part.data), self.runs[-1] if self.runs else None
            if last and (last.type, last.end, last.rows % PANEL_ROWS) == (part.type, address, 0):
                last.rows += part.rows
            else:
                self.runs.append(PanelRun(part.type, address, self.rows, part.rows, part.columns))
            self.rows += part.rows


def main_runs(weights: Iterable[object]) -> list[PanelRun]:
    """Those of the type that takes the most bytes."""
    by_type: defaultdict[TensorType, list[PanelRun]] = defaultdict(list)
    for matrix in weights:
        for run in matrix.runs if isinstance(matrix, CpuMatrix) else ():
            by_type[run.type].append(run)
    return max(by_type.values(), key=lambda runs: sum(run.end - run.address for run in runs))


class CpuChoices(NamedTuple):
    ids: CpuRows  # each row's experts, the best first
    experts: int  # how many there are to choose from
