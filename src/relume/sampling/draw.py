"""Temperature, the filters and the random draw."""

import math
from hashlib import blake2b

import numpy as np

from relume.sampling.logits import Ids, Row, best_token, down_to, largest
from relume.types.generation_config import GenerationConfig

_NUCLEUS_FLOORS = (1e-3, 1e-5, 0.0)  # relative to the best token; the first that covers top_p spares a long sort
_RUN = 256  # a draw picks a run of this many tokens, then a token in it


def uniform(seed: int, sample: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing but the arguments."""
    digest = blake2b(b"%d %d %d" % (seed, sample, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def draw(row: Row, config: GenerationConfig, point: float) -> tuple[int, float]:
    """The token at `point` of the filtered distribution, and its log-probability there."""
    best = row[best_token(row)]
    ids = largest(row, config.top_k) if 0 < config.top_k < len(row) else None
    weights = (row if ids is None else row[ids]) - best
    weights /= min(max(config.temperature, 1e-30), 1e30)  # within float32
    np.exp(weights, out=weights)
    if (kept := _survivors(weights, config.top_p, config.min_p)) is not None:
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    index, total = _locate(weights, point)
    return index if ids is None else int(ids[index]), math.log(float(weights[index]) / total)


def _survivors(weights: Row, top_p: float, min_p: float) -> Ids | None:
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
    count = min(int(ranked.cumsum(dtype=np.float64).searchsorted(wanted, "right")) + 1, len(ranked))
    return ids[down_to(candidates, ranked[count - 1], count)]


def _locate(weights: Row, point: float) -> tuple[int, float]:
    """The index at `point` of the cumulative weights, never one of weight 0; and their sum."""
    run_ends = np.add.reduceat(weights, np.arange(0, len(weights), _RUN)).cumsum(dtype=np.float64)
    total = float(run_ends[-1])
    run = int(run_ends.searchsorted(point * total, "right"))
    rest = point * total - (run_ends[run - 1] if run else 0.0)
    ends = weights[run * _RUN : (run + 1) * _RUN].cumsum(dtype=np.float64)
    # The two sums round differently, so `rest` may lie just past the run's end.
    return run * _RUN + int(ends.searchsorted(min(rest, math.nextafter(ends[-1], 0)), "right")), total
