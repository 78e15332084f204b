"""One layer of an encoder's head, which turns a pooled row into a vector or into scores."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from relume.backends.ops import Activation, Rows
from relume.models.blocks.block import Scope
from relume.models.blocks.norm import Norm

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class Projection:
    inputs: int
    outputs: int
    activation: Activation | Literal["tanh"] = "identity"
    norm: Norm | None = None  # after the activation

    def take(self, take: "Taker", index: int, source: str) -> None:
        take = take.under(f"head.{index}.")
        shape = (self.outputs, self.inputs)
        if self.outputs == 1:  # a GGUF drops that dimension
            take.squeeze(source + ".weight")
        take.keep_matrix("pooled", [take.rows(source + ".weight", *shape[self.outputs == 1 :])])
        if take.has(source + ".bias"):
            take.keep_vector("pooled.bias", take.values(source + ".bias", self.outputs))
        if self.norm:
            self.norm.take(take, "norm", "cls.norm", self.outputs)

    def forward(self, scope: Scope, x: Rows) -> Rows:
        x = scope.linear(x, "pooled")
        x = scope.ops.softcap(x, 1.0) if self.activation == "tanh" else scope.ops.activate(x, self.activation)
        return self.norm.forward(scope, x, "norm") if self.norm else x
