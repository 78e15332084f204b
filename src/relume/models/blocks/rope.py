"""Rotary position encoding."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from relume.backends.ops import Rows
from relume.models.blocks.block import Scope

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class Rope:
    """Its scaling is already applied. The tuples have one entry a pair."""

    frequencies: tuple[float, ...]
    axes: tuple[int, ...]  # which of a token's positions turns the pair
    scale: float = 1.0  # of cosines and sines
    long_frequencies: tuple[float, ...] = ()  # LongRoPE's, for a context of over `short_context` tokens
    short_context: int = 0
    stretched_context: int = 0  # what YaRN lengthens the context to

    def within(self, context_length: int) -> Self:
        """LongRoPE goes by the context and not by a sequence's length, so that stored keys stay valid as it grows."""
        return replace(self, long_frequencies=()) if context_length <= self.short_context else self

    def take(self, take: "Taker") -> None:
        for field in ("frequencies", "long_frequencies", "axes"):
            if values := getattr(self, field):
                take.keep_vector(field, np.array(values, np.float32))

    def table(self, scope: Scope, positions: Rows) -> Rows:
        frequencies = scope.weight("long_frequencies" if self.long_frequencies else "frequencies")
        return scope.ops.rope_table(positions, frequencies, scope.weight("axes"), self.scale)
