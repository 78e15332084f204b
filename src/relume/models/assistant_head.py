"""Gemma 4's assistant: a few narrow layers that make no keys and values, and read the model's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from relume.backends.ops import Batch, LayerCache, Rows
from relume.models.blocks.block import Context, Scope
from relume.models.blocks.norm import Norm
from relume.models.stack import Stack

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class AssistantHead:
    stack: Stack  # each mixer's `cache_source` is a layer of the model
    output_norm: Norm
    width: int
    vocab_size: int

    def within(self, context_length: int) -> Self:
        return replace(self, stack=self.stack.within(context_length))

    def take(self, take: "Taker") -> None:
        model_width, take = take.width, replace(take, width=self.width)
        take.linear("input", {"nextn.pre_projection": self.width}, 2 * model_width)
        self.stack.take(take)
        self.output_norm.take(take, "output_norm", "output_norm")
        take.linear("next_hidden", {"nextn.post_projection": model_width})
        # It takes its tokens' embeddings from the model, so its own table serves only for the logits.
        output = "output.weight" if take.has("output.weight") or not take.convention.may_tie else "token_embd.weight"
        take.keep_matrix("output", [take.rows(output, self.vocab_size, self.width)])
        take.weights.discard(take.spell("token_embd.weight"))

    def guess(
        self, scope: Scope, embedded: Rows, hidden: Rows, batch: Batch, caches: Sequence[LayerCache]
    ) -> tuple[Rows, Rows]:
        tables = self.stack.rope_tables(scope, batch.positions)
        x = scope.linear(scope.ops.join([embedded, hidden]), "input")
        for index, layer in enumerate(self.stack.layers):
            assert layer.mixer.cache_source is not None
            context = Context(tables, batch, caches[layer.mixer.cache_source])
            x = layer.forward(scope.under(f"layers.{index}."), x, context)
        x = self.output_norm.forward(scope, x, "output_norm")
        return x, scope.linear(x, "next_hidden")
