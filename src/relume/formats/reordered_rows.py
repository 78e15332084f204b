"""A small matrix with its rows in any other order."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from relume.formats.rows import Bytes, SourceRows


def reordered(stored: SourceRows, order: NDArray[np.intp]) -> SourceRows:
    """Row i is row `order[i]` of `stored`. Unlike many short sections, it packs with no padding between them."""
    return _Reordered(stored.type, len(order), stored.columns, stored, order)


@dataclass(frozen=True, slots=True, eq=False)
class _Reordered(SourceRows):
    stored: SourceRows
    order: NDArray[np.intp]

    def _read(self, start: int, stop: int) -> Bytes:
        return self.stored.read()[self.order[start:stop]]

    def spent(self, start: int, stop: int) -> list[Bytes]:
        return self.stored.spent(0, self.stored.rows) if stop == self.rows else []
