"""The dense feed-forward network, with or without a gate."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from relume.backends.ops import Activation, Rows
from relume.models.blocks.block import Scope

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class Dense:
    inner_width: int
    activation: Activation = "silu"
    gated: bool = True

    @property
    def mixture(self) -> None:
        return None

    def take(self, take: "Taker", suffix: str = "") -> None:
        """`suffix` ends the tensors' names, where a layer has more than one network."""
        gate, up, fused, down = (f"ffn_{role}{suffix}" for role in ("gate", "up", "gate_up", "down"))
        if not self.gated:
            take.linear("up", {up: self.inner_width})
        elif take.has(fused + ".weight") and not take.has(gate + ".weight"):
            take.linear("gate_up", {fused: 2 * self.inner_width})
        else:
            take.linear("gate_up", {gate: self.inner_width, up: self.inner_width})
        take.linear("down", {down: take.width}, self.inner_width)

    def forward(self, scope: Scope, x: Rows) -> Rows:
        if self.gated:
            gate, up = scope.ops.split(scope.linear(x, "gate_up"), (self.inner_width, self.inner_width))
            inner = scope.ops.activate(gate, self.activation, up)
        else:
            inner = scope.ops.activate(scope.linear(x, "up"), self.activation)
        return scope.linear(inner, "down")
