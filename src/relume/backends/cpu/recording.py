"""Where kernel calls go, and where their outputs live: in a graph for later, or run at once."""

import struct
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume.backends import memory
from relume.backends.cpu import _native
from relume.backends.cpu.operands import VALUE_BYTES, Buffer, CpuRows, RowCount
from relume.backends.cpu.packing import round_up
from relume.backends.cpu.processor import Processor
from relume.types.errors import ModelError


class Recording:
    """A list of kernel calls over buffers that never move."""

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self._spare: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)
        self._kept: list[object] = []
        self._equal_counts: set[tuple[RowCount, RowCount]] = set()
        self.bytes = 0  # of all its buffers
        self.zeros = CpuRows(Buffer(np.zeros(VALUE_BYTES, np.uint8), []), RowCount(1), 0, 1)  # any number of rows
        self._clear()

    def _clear(self) -> None:
        self._program = _native.Program(self.processor.instruction_set)
        self._kernels: list[str] = []

    def allocate(self, size: int) -> Buffer:
        spare = self._spare[size]
        if not spare:
            spare.append(memory.reserve(size))
            self.bytes += size
        return Buffer(spare.pop(), spare)

    def keep(self, *owners: object) -> None:
        """Hold on to what owns memory that the calls point to."""
        self._kept += owners

    def same_rows(self, first: CpuRows, *others: CpuRows) -> bool:
        """Whether all have room for as many rows. That they have as many is checked at each replay."""
        self._equal_counts.update((first.count, each.count) for each in others if each.count is not first.count)
        return all(each.count.capacity == first.count.capacity for each in others)

    def rows(self, count: RowCount, width: int) -> CpuRows:
        # An odd number of cache lines a row spreads a column over all cache sets.
        stride = round_up(width, 16) | 16
        return CpuRows(self.allocate(count.capacity * stride * VALUE_BYTES), count, stride, width)

    def input(self, like: NDArray[Any]) -> CpuRows:
        """Rows of this array's shape, in a buffer that no op reuses."""
        width = like.shape[1] if like.ndim == 2 else 1
        rows = CpuRows(Buffer(np.empty(like.size * VALUE_BYTES, np.uint8), []), RowCount(len(like)), width, width)
        self.keep(rows)
        self.bytes += rows.buffer.data.size
        return rows

    def constant(self, values: NDArray[np.int32]) -> CpuRows:
        rows = self.input(values)
        rows.array(np.int32)[:, 0] = values
        return rows

    def call(self, kernel: str, *arguments: int | float | CpuRows) -> None:
        """Arguments are in the order of the kernel's fields; a float must be given as one."""
        packed = b"".join(
            struct.pack("4q", *argument.words)
            if isinstance(argument, CpuRows)
            else struct.pack("d" if isinstance(argument, float) else "q", argument)
            for argument in arguments
        )
        self._program.append(kernel, packed)
        self._kernels.append(kernel)

    def replay(self) -> None:
        for one, other in self._equal_counts:
            if one.live[0] != other.live[0]:
                raise ModelError(f"the model combines {one.live[0]} rows with {other.live[0]}")
        processor = self.processor
        if processor.kernel_seconds is None:
            self._program.replay(processor.threads)
            return
        for kernel, seconds in zip(self._kernels, self._program.profile(processor.threads), strict=True):
            processor.kernel_seconds[kernel] += seconds

    def rehearse(self, threads: int) -> list[tuple[int, float]]:
        """Replay on one thread, with the work cut as for `threads`. Gives the tasks and seconds of each round."""
        return self._program.rehearse(threads)


class Immediate(Recording):
    """Replays each call at once, as a list of one."""

    def allocate(self, size: int) -> Buffer:
        return Buffer(np.empty(size, np.uint8), [])

    def call(self, kernel: str, *arguments: int | float | CpuRows) -> None:
        super().call(kernel, *arguments)
        self.replay()
        self._clear()
