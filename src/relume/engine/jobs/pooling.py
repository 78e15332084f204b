"""A job that wants one row for a whole text: a vector, or a reranker's logits."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from relume.engine.request import Request
from relume.engine.submission import Pooling
from relume.models.encoder import PoolingMode, Text

Floats: TypeAlias = NDArray[np.float32]

_TINY = 1e-12  # a vector of zeros stays one


def _weighted_mean(rows: Floats, skipped: int) -> Floats:
    weights = np.arange(skipped + 1, skipped + len(rows) + 1, dtype=np.float32)
    mean: Floats = (rows * weights[:, None]).sum(0) / weights.sum()
    return mean


# NumPy adds up such rows one after another, so the bits do not depend on where they lie.
_POOLS: dict[PoolingMode, Callable[[Floats, int], Floats]] = {
    "cls": lambda rows, _: rows[0],
    "lasttoken": lambda rows, _: rows[-1],
    "max": lambda rows, _: rows.max(0),
    "mean": lambda rows, _: rows.sum(0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
}


@dataclass(slots=True, eq=False)
class PoolingJob:
    request: Request
    text: Text
    pooling: Pooling  # with its modes filled in
    caller: Hashable

    @property
    def only_row(self) -> int | None:
        """The one row that it needs, if it needs no other."""
        if self.pooling.modes == ("cls",):
            return self.pooling.skipped
        return len(self.text.tokens) - 1 if self.pooling.modes == ("lasttoken",) else None

    def pool(self, rows: Floats) -> Floats:
        skipped = self.pooling.skipped
        return np.concatenate([_POOLS[mode](rows[skipped:], skipped) for mode in self.pooling.modes])

    def finish(self, row: Floats) -> Floats:
        """From what the model's head made of the pooled row."""
        vector = row[: self.pooling.dimensions].astype(np.float64)
        if self.pooling.normalize:
            vector /= max(np.square(vector).sum() ** 0.5, _TINY)
        return vector.astype(np.float32)
