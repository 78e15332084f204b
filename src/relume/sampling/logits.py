"""Arithmetic on one row of logits. Ties always go to the lowest id."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relume.types.errors import ConfigError, ModelError

Logits: TypeAlias = NDArray[np.float32]
Ids: TypeAlias = NDArray[np.intp]


def best_token(row: Logits) -> int:
    """The argmax, which also finds any NaN."""
    token = int(row.argmax())
    if row[token] == -math.inf:
        raise ConfigError("no token is allowed next; loosen the schema or grammar, logit_bias or min_new_tokens")
    if not math.isfinite(row[token]):
        raise ModelError("the model's logits are not finite numbers; its weights may be damaged")
    return token


def log_softmax(row: Logits) -> Logits:
    shifted: Logits = row - row[best_token(row)]
    shifted -= math.log(np.exp(shifted).sum())
    return shifted


def largest(values: NDArray[Any], count: int) -> Ids:
    """The indices of the `count` largest values, in no useful order."""
    if count >= len(values):
        return np.arange(len(values))
    return down_to(values, np.partition(values, -count)[-count], count)


def down_to(values: NDArray[Any], least: float, count: int) -> Ids:
    """`largest`, when the least of them is known."""
    above = np.flatnonzero(values > least)
    return np.concatenate((above, np.flatnonzero(values == least)[: count - len(above)]))


def likeliest(log_probs: Logits, count: int) -> dict[int, float]:
    """The best tokens and their values, best first."""
    ids = largest(log_probs, count)
    ids = ids[np.lexsort((ids, -log_probs[ids]))]
    return dict(zip(ids.tolist(), log_probs[ids].tolist(), strict=True))
