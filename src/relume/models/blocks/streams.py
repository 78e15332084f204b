"""Several residual streams side by side. A branch reads a gated mean of them, and adds its result to each."""

from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from relume.backends.ops import Rows
from relume.models.blocks.block import Scope
from relume.models.blocks.norm import Norm

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True, kw_only=True)
class Streams(Norm):
    """It stands where other models have a norm, and gives rows of one stream's width."""

    count: int
    width: int  # of each
    rank: int  # of the gates

    def take(self, take: "Taker", name: str, source: str, width: int | None = None) -> None:
        """For the model's end, where nothing is written back."""
        self._take(take, name, "output_hc", {"output_hc_down": self.rank})

    def take_branch(self, take: "Taker", name: str, source: str) -> None:
        apart = {f"{source}_down": self.rank, f"{source}_inject": self.count}
        merged = {f"{source}_down_inject": self.rank + self.count}
        self._take(take, name, source, merged if take.has(f"{source}_down_inject.weight") else apart)

    def _take(self, take: "Taker", name: str, source: str, down: dict[str, int]) -> None:
        self.take_norm(take, name, f"{source}_norm")
        take.linear(f"{name}.down", down, self.count * self.width)
        take.linear(f"{name}.up", {f"{source}_up": self.count * self.width}, self.rank)

    def take_norm(self, take: "Taker", name: str, source: str) -> None:
        take.keep_vector("ones", np.ones(self.width, np.float32))
        Norm.take(self, take, name, source, self.count * self.width)

    def norm(self, scope: Scope, x: Rows, name: str) -> Rows:
        """Each stream alone, with weights of its own."""
        return scope.ops.scale_columns(scope.ops.rms_norm(x, scope.weight("ones"), self.epsilon), scope.weight(name))

    def forward(self, scope: Scope, x: Rows, name: str) -> Rows:
        normed = self.norm(scope, x, name)
        return self._gated_mean(scope, normed, self._down(scope, normed, name), name)

    def read(self, scope: Scope, x: Rows, name: str) -> tuple[Rows, Rows]:
        """A branch's input, and how much of its result each stream takes, for `write`."""
        normed = self.norm(scope, x, name)
        low, shares = scope.ops.split(self._down(scope, normed, name), [self.rank, self.count])
        return self._gated_mean(scope, normed, low, name), scope.ops.activate(shares, "sigmoid")

    def write(self, scope: Scope, x: Rows, branch: Rows, shares: Rows) -> Rows:
        return scope.ops.add(x, scope.ops.scale_parts(self.repeat(scope, branch), shares), 2.0)

    def repeat(self, scope: Scope, x: Rows) -> Rows:
        return scope.ops.join([x] * self.count)

    def _down(self, scope: Scope, normed: Rows, name: str) -> Rows:
        return scope.ops.scale(scope.linear(normed, f"{name}.down"), 1 / self.count)

    def _gated_mean(self, scope: Scope, normed: Rows, low: Rows, name: str) -> Rows:
        ops = scope.ops
        gated = ops.activate(scope.linear(ops.activate(low, "silu"), f"{name}.up"), "sigmoid", normed)
        streams = ops.split(gated, [self.width] * self.count)
        return ops.scale(reduce(ops.add, streams), 1 / self.count)
