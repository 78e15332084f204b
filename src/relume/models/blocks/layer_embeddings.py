"""Per-layer embeddings: a second table gives each layer more values for each token, which it lets in by a gate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from relume.backends.ops import Activation, Rows
from relume.models.blocks.block import Scope
from relume.models.blocks.norm import Norm
from relume.models.metadata import MAX_VOCABULARY

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class LayerEmbeddings:
    size: int  # for each layer
    norm: Norm
    activation: Activation

    def take_table(self, take: "Taker", vocab_size: int, layers: int) -> None:
        table = "per_layer_token_embd.weight"
        rows = max(vocab_size, take.weights.height(take.spell(table), MAX_VOCABULARY))  # it may be padded further
        take.keep_matrix("layer_embedding", [take.rows(table, rows, layers * self.size)])
        take.linear("layer_projection", {"per_layer_model_proj": layers * self.size})
        self.norm.take(take, "layer_projection_norm", "per_layer_proj_norm", self.size)

    def inputs(self, scope: Scope, tokens: Rows, embedded: Rows, width: int, layers: int) -> Sequence[Rows]:
        """Each layer's: its part of the token's row, mixed with a projection of the first embedding."""
        ops = scope.ops
        projected = ops.scale(scope.linear(embedded, "layer_projection"), width**-0.5)
        projected = self.norm.forward(scope, projected, "layer_projection_norm")
        both = ops.add(projected, ops.embed(scope.weight("layer_embedding"), tokens), self.size**0.5)
        return ops.split(ops.scale(both, 0.5**0.5), [self.size] * layers)

    def take(self, take: "Taker") -> None:
        take.linear("input_gate", {"inp_gate": self.size})
        take.linear("input_output", {"proj": take.width}, self.size)
        self.norm.take(take, "post_input_norm", "post_norm")

    def forward(self, scope: Scope, x: Rows, own_input: Rows) -> Rows:
        """A third branch of a layer."""
        gated = scope.ops.activate(scope.linear(x, "input_gate"), self.activation, own_input)
        return self.norm.forward(scope, scope.linear(gated, "input_output"), "post_input_norm")
