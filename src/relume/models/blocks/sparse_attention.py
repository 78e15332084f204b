"""Attention that sees only the groups of tokens that a small indexer picks, and the latest few."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING

from relume.backends.caches import KVGroup
from relume.backends.ops import Attention, Rows, Selection
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.block import Context, Scope

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True, kw_only=True)
class SparseAttention(SelfAttention):
    """Each token keeps a note: its index key and its rope table. A group's last token keeps the group's key instead."""

    index_heads: int
    index_size: int
    group_size: int
    groups: int  # how many a token sees
    context_length: int = 0  # known once the model is loaded

    @property
    def cache_group(self) -> KVGroup:
        return KVGroup(1, self.kv_heads, self.head_size, note_size=sum(self._note_widths))

    @property
    def _note_widths(self) -> tuple[int, int]:
        assert self.rope
        return self.index_size, 2 * len(self.rope.frequencies)

    def within(self, context_length: int) -> "SparseAttention":
        return replace(SelfAttention.within(self, context_length), context_length=context_length)

    def describe(self) -> str:
        return f"{SelfAttention.describe(self)} over the best {self.groups * self.group_size:,} tokens"

    def take(self, take: "Taker") -> None:
        assert self.head_norm
        SelfAttention.take(self, take)
        heights = {"indexer.q_proj": self.index_heads * self.index_size, "indexer.k_proj": self.index_size}
        take.fused("indexer", "indexer.qk_proj", heights)
        self.head_norm.take(take, "index_q_norm", "indexer.q_norm", self.index_size)
        self.head_norm.take(take, "index_k_norm", "indexer.k_norm", self.index_size)

    def attend(self, scope: Scope, x: Rows, q: Rows, keys_and_values: list[Rows], context: Context) -> Rows:
        assert context.batch and context.cache and self.rope and self.head_norm
        ops, table, (k, v) = scope.ops, context.rope_tables[self.rope], keys_and_values
        ops.store_kv(k, v, context.batch, context.cache)
        queries, key = ops.split(scope.linear(x, "indexer"), [self.index_heads * self.index_size, self.index_size])
        self._store_group_keys(scope, key, table, context)
        queries = ops.rope(self.head_norm.forward(scope, queries, "index_q_norm"), table, self.index_size)
        selection = Selection(queries, self.index_size, self.group_size, self.groups, self.context_length)
        attention = Attention(self.head_size, self.scale, logit_rows_only=context.last)
        return ops.attend(q, attention, context.batch, context.cache, selection=selection)

    def _store_group_keys(self, scope: Scope, key: Rows, table: Rows, context: Context) -> None:
        """Every token computes the key of the group that it would end. Only those that do end one store it."""
        assert context.batch and context.cache and self.head_norm
        ops, batch, cache = scope.ops, context.batch, context.cache
        ops.store_notes(ops.join([key, table]), batch, cache)
        notes = [ops.read_notes(batch, cache, back) for back in reversed(range(self.group_size))]
        keys, tables = zip(*(ops.split(note, self._note_widths) for note in notes), strict=True)
        mean = ops.scale(reduce(ops.add, keys), 1 / self.group_size)
        turned = ops.rope(self.head_norm.forward(scope, mean, "index_k_norm"), tables[0], self.index_size)
        ops.store_notes(turned, batch, cache, every=self.group_size)
