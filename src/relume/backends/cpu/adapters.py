"""Lays LoRA adapters out for csrc/kernels/low_rank.h.

Decoding reads all of an adapter for each token, so its values are kept as F16.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from relume.backends import memory
from relume.backends.adapters import ADAPTER_SLOTS, LowRank, Updates
from relume.backends.cpu.calls import require
from relume.backends.cpu.operands import address_of
from relume.backends.cpu.packing import PANEL_ROWS, round_up

_STRETCH = 256
_CACHE_LINE = 64
_UPDATE, _UP_PART = struct.Struct("5q"), struct.Struct("5q")


class _Placed(NamedTuple):
    address: int  # of its `LowRankUpdate`
    rows: int  # the least that its matrix must have
    columns: int


class CpuAdapter:
    """One block of memory, in the order in which a pass reads it."""

    def __init__(self, updates: Updates) -> None:
        self._data, self._used = memory.reserve(sum(map(_most_bytes, updates.values()))), 0
        self.placed = {name: self._place(parts) for name, parts in updates.items()}

    def _place(self, parts: Sequence[LowRank]) -> _Placed:
        downs, down_scales = zip(*(_as_halves(part.down) for part in parts), strict=True)
        ups, up_scales = zip(*(_as_halves(part.up) for part in parts), strict=True)
        scales = np.prod([[part.scale for part in parts], down_scales, up_scales], axis=0)
        by_rank = scales.repeat([len(each) for each in downs]).astype(np.float32)
        down, columns = np.concatenate(downs), parts[0].down.shape[1]
        stretches = [_panels(down[:, first : first + _STRETCH]) for first in range(0, columns, _STRETCH)]

        header = self._take(_UPDATE.size + len(parts) * _UP_PART.size)
        scales_at = self._put(np.pad(by_rank, (0, -len(down) % PANEL_ROWS)))
        down_at, rank_panels = self._put(np.concatenate(stretches)), -(-len(down) // PANEL_ROWS)
        update = _UPDATE.pack(down_at, scales_at, rank_panels, address_of(header) + _UPDATE.size, len(parts))
        header[:] = np.frombuffer(b"".join([update, *self._up_parts(parts, ups)]), np.uint8)
        return _Placed(address_of(header), max(part.first_row + len(part.up) for part in parts), columns)

    def _up_parts(self, parts: Sequence[LowRank], ups: Sequence[NDArray[np.float16]]) -> Iterator[bytes]:
        first_rank = 0
        for part, up in zip(parts, ups, strict=True):
            before, rank = part.first_row % PANEL_ROWS, len(part.down)
            padded = np.pad(up, [(before, 0), (0, 0)])
            place = part.first_row - before, -(-len(padded) // PANEL_ROWS), first_rank, rank
            yield _UP_PART.pack(self._put(_panels(padded)), *place)
            first_rank += rank

    def _take(self, size: int) -> NDArray[np.uint8]:
        start, self._used = self._used, self._used + round_up(size, _CACHE_LINE)
        return self._data[start : start + size]

    def _put(self, values: NDArray[np.float16] | NDArray[np.float32]) -> int:
        place = self._take(values.nbytes)
        place[:] = values.view(np.uint8)
        return address_of(place)


class CpuAdapterSlots:
    """Graphs hold raw addresses. So each matrix has an array that never moves, with its update's address by slot."""

    def __init__(self) -> None:
        self._adapters: Sequence[CpuAdapter] = ()
        self._arrays: dict[str, tuple[NDArray[np.int64], int, int]] = {}  # with the matrix's rows and columns

    def address(self, name: str, rows: int, columns: int) -> int:
        if name not in self._arrays:
            self._arrays[name] = np.zeros(ADAPTER_SLOTS, np.int64), rows, columns
            self._point(name)
        return address_of(self._arrays[name][0])

    def fill(self, adapters: Sequence[CpuAdapter]) -> None:
        if adapters != self._adapters:
            self._adapters = adapters
            for name in self._arrays:
                self._point(name)

    def _point(self, name: str) -> None:
        array, rows, columns = self._arrays[name]
        array[:] = 0
        for slot, adapter in enumerate(self._adapters):
            if placed := adapter.placed.get(name):
                require(placed.rows <= rows and placed.columns == columns, "an adapter")
                array[slot] = placed.address


def _as_halves(values: NDArray[np.float32]) -> tuple[NDArray[np.float16], float]:
    """And their scale: a power of two that keeps them within F16's range, where F16 and BF16 values lose nothing."""
    exponent = math.frexp(float(np.abs(values).max()))[1] - 15
    return np.ldexp(values, -exponent).astype(np.float16), 2.0**exponent


def _panels(rows: NDArray[np.float16]) -> NDArray[np.float16]:
    """Flat, as [panel][column][16 rows]."""
    padded = np.pad(rows, [(0, -len(rows) % PANEL_ROWS), (0, 0)])
    return padded.reshape(-1, PANEL_ROWS, rows.shape[1]).swapaxes(1, 2).ravel()


def _most_bytes(parts: Sequence[LowRank]) -> int:
    down: int = round_up(sum(len(part.down) for part in parts), PANEL_ROWS) * (
        parts[0].down.shape[1] + 2
    )  # with scales
    up = sum((len(part.up) + 2 * PANEL_ROWS) * len(part.down) for part in parts)
    return 2 * (down + up) + 2 * _CACHE_LINE * (1 + len(parts))  # with the header, and each array aligned
