"""A multi-token prediction (MTP) head: one more attention layer, trained with the model to see a token further."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from relume.backends.ops import Batch, LayerCache, Rows
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.block import Context, FeedForward, Scope
from relume.models.blocks.norm import Norm
from relume.models.blocks.rope import Rope
from relume.models.layer import Layer

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class MTPHead:
    """It needs keys and values of every token, but the rest of its layer only to draft. So the two lie apart."""

    attention: SelfAttention
    feed_forward: FeedForward | None
    norm: Norm
    vocab_size: int

    def within(self, context_length: int) -> Self:
        return replace(self, attention=self.attention.within(context_length))

    @property
    def _layer(self) -> Layer:
        """Without its keys and values."""
        return Layer(replace(self.attention, cache_source=0), self.feed_forward, self.norm)

    @property
    def _rope(self) -> Rope:
        assert self.attention.rope
        return self.attention.rope

    def take(self, take: "Taker") -> None:
        self.norm.take(take, "embedding_norm", "enorm")
        self.norm.take(take, "hidden_norm", "hnorm")
        take.linear("input", {"eh_proj": take.width}, 2 * take.width)
        kv_width = self.attention.kv_heads * self.attention.head_size
        take.linear("kv", {"attn_k": kv_width, "attn_v": kv_width})
        self.norm.take(take, "k_norm", "attn_k_norm", self.attention.head_size)
        self._rope.take(take.under("rope."))
        self._layer.take(take)
        self.norm.take(take, "output_norm", "shared_head_norm")
        for name, source in (("embedding", "embed_tokens.weight"), ("output", "shared_head_head.weight")):
            if take.has(source):  # or else it uses the model's
                take.keep_matrix(name, [take.rows(source, self.vocab_size, take.width)])

    def remember(self, scope: Scope, embedded: Rows, hidden: Rows, batch: Batch, cache: LayerCache) -> Rows:
        """Store the rows' keys and values, and return the layer's input."""
        ops, norm, head_size = scope.ops, self.norm, self.attention.head_size
        parts = norm.forward(scope, embedded, "embedding_norm"), norm.forward(scope, hidden, "hidden_norm")
        x = scope.linear(ops.join(parts), "input")
        keys_and_values = scope.linear(norm.forward(scope, x, "mixer_norm"), "kv")
        k, v = ops.split(keys_and_values, [self.attention.kv_heads * head_size] * 2)
        k = ops.rope(norm.forward(scope, k, "k_norm"), self._rope_table(scope, batch), head_size)
        ops.store_kv(k, v, batch, cache)
        return x

    def guess(
        self, scope: Scope, embedded: Rows, hidden: Rows, batch: Batch, caches: Sequence[LayerCache]
    ) -> tuple[Rows, Rows]:
        x = self.remember(scope, embedded, hidden, batch, caches[0])
        x = self._layer.forward(scope, x, Context({self._rope: self._rope_table(scope, batch)}, batch, caches[0]))
        x = self.norm.forward(scope, x, "output_norm")
        return x, x

    def _rope_table(self, scope: Scope, batch: Batch) -> Rows:
        return self._rope.table(scope.under("rope."), batch.positions)
