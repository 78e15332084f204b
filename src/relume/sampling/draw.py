"""Temperature, the filters and the random draw."""

import math
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from relume.sampling.logits import Ids, Logits, best_token, down_to, largest
from relume.types.generation_config import GenerationConfig

_NUCLEUS_FLOORS = (1e-3, 1e-4, 1e-5, 0.0)  # of the best weight; the first that covers top_p spares a long sort
_RUN = 256


def uniform(seed: int, sample: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing but the arguments."""
    digest = blake2b(b"%d %d %d" % (seed, sample, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def safe_temperature(config: GenerationConfig) -> float:
    return min(max(config.temperature, 1e-30), 1e30)  # within float32


def draw(row: Logits, config: GenerationConfig, point: float) -> tuple[int, float]:
    """The token at `point` of the filtered distribution, and its log-probability there."""
    best = row[best_token(row)]
    ids = largest(row, config.top_k) if 0 < config.top_k < len(row) else None
    weights = (row if ids is None else row[ids]) - best
    weights /= safe_temperature(config)
    np.exp(weights, out=weights)
    if (kept := _survivors(weights, config.top_p, config.min_p)) is not None:
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    sums = _Cumulative(weights)
    index = sums.first_above(point * sums.total)
    return index if ids is None else int(ids[index]), math.log(float(weights[index]) / sums.total)


def _survivors(weights: Logits, top_p: float, min_p: float) -> Ids | None:
    """What min_p and top_p keep of weights whose largest is 1; None is everything."""
    if top_p == 1:
        return np.flatnonzero(weights >= min_p) if min_p else None
    wanted = top_p * float(weights.sum())
    for floor in _NUCLEUS_FLOORS:
        ids = np.flatnonzero(weights >= max(floor, min_p))
        candidates = weights[ids]
        if floor <= min_p or candidates.sum() > wanted:
            break
    ranked = np.sort(candidates)[::-1]
    last = _Cumulative(ranked).first_above(wanted)
    return ids[down_to(candidates, ranked[last], last + 1)]


class _Cumulative:
    """Running sums in two levels, since `cumsum` over a whole vocabulary is slow."""

    def __init__(self, weights: Logits) -> None:
        self._weights = weights
        self._run_ends = np.add.reduceat(weights, np.arange(0, len(weights), _RUN)).astype(np.float64).cumsum()
        self.total = float(self._run_ends[-1])

    def first_above(self, mass: float) -> int:
        """Where the running sum passes `mass`, or else reaches its total. The weight there is never 0."""
        run = _first_above(self._run_ends, mass)
        ends = self._weights[run * _RUN : (run + 1) * _RUN].astype(np.float64).cumsum()
        return run * _RUN + _first_above(ends, mass - (self._run_ends[run - 1] if run else 0.0))


def _first_above(sums: NDArray[np.float64], mass: float) -> int:
    return int(sums.searchsorted(min(mass, math.nextafter(sums[-1], 0)), "right"))
