"""Keeps one caller's slow grammar from slowing everyone's steps.

Finding the tokens that a grammar allows can take longer than the model does, and the whole step waits for it. So the
callers' masks share about as much time as the rest of a step takes. One that needs more gets fewer tokens.
"""

import math
from collections.abc import Mapping
from time import perf_counter

from relume.engine.callers import Caller

_LEAST_SECONDS = 0.01  # that the masks of a step may take, however quick the model is


class MaskPace:
    def __init__(self) -> None:
        self._step_began, self._mask_seconds = perf_counter(), 0.0
        self._overdrafts: dict[Caller, float] = {}  # in seconds: one mask may take several steps' shares

    def most_tokens(self, masks: Mapping[Caller, list[float]]) -> dict[Caller, int]:
        """For those that must hold back in this step. `masks` has the seconds expected for each sequence."""
        began, self._step_began = self._step_began, perf_counter()
        rest_of_step = max(self._step_began - began - self._mask_seconds, _LEAST_SECONDS)
        needs = {caller: sum(seconds) for caller, seconds in masks.items()}
        # Holding back the one that needs least would help nobody.
        share = max(rest_of_step / max(1, sum(map(bool, needs.values()))), min(needs.values(), default=0.0))
        overdrafts, self._overdrafts, self._mask_seconds, most = self._overdrafts, {}, 0.0, {}
        for caller, need in needs.items():
            if need > share:
                credit, each = share - overdrafts.get(caller, 0.0), need / len(masks[caller])
                most[caller] = max(0, math.ceil(credit / each))
                need = most[caller] * each
                self._overdrafts[caller] = need - credit
            self._mask_seconds += need
        return most
