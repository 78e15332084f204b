"""RMS norm and layer norm."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from relume.backends.ops import Rows
from relume.models.blocks.block import Scope

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class Norm:
    epsilon: float
    centred: bool = False  # a layer norm
    weighted: bool = True
    biased: bool = True  # if it is centred

    def take(self, take: "Taker", name: str, source: str, width: int | None = None) -> None:
        """`width` is a head's, if each head is normalised alone."""
        width = width or take.width
        if not self.weighted:
            take.keep_vector(name, np.ones(width, np.float32))
            return
        offset = 0.0 if take.weights.exported else take.convention.norm_offset
        take.keep_vector(name, take.values(source + ".weight", width) + offset)
        if self.centred:
            bias = take.values(source + ".bias", width) if self.biased else np.zeros(width, np.float32)
            take.keep_vector(name + ".bias", bias)

    def forward(self, scope: Scope, x: Rows, name: str) -> Rows:
        if self.centred:
            return scope.ops.layer_norm(x, scope.weight(name), scope.weight(name + ".bias"), self.epsilon)
        return scope.ops.rms_norm(x, scope.weight(name), self.epsilon)
