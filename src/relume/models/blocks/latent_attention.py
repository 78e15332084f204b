"""Multi-head latent attention (MLA): a token keeps one short vector, from which all heads' keys and values follow.

They are never made. Each head's key matrix is applied to its query instead, and its value matrix to its result, so
all heads attend over the vectors as they are stored. Prompts take this form too, so that they give decoding's bits.
"""

from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Self

from relume.backends.backend import PACK_ROWS
from relume.backends.caches import KVGroup
from relume.backends.ops import Attention, Rows
from relume.models.blocks.block import Context, Scope
from relume.models.blocks.norm import Norm
from relume.models.blocks.rope import Rope
from relume.types.errors import ModelError

if TYPE_CHECKING:
    from relume.formats.rows import SourceRows
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class LatentAttention:
    heads: int
    query_rank: int
    latent_size: int
    plain_size: int  # the columns of a head's query that rope leaves alone; `rope` says how many more there are
    value_size: int
    rope: Rope
    norm: Norm

    @property
    def _rope_size(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def cache_group(self) -> KVGroup:
        return KVGroup(1, 1, self.latent_size + self._rope_size, latent_size=self.latent_size)

    @property
    def cache_source(self) -> None:
        return None

    def within(self, context_length: int) -> Self:
        return replace(self, rope=self.rope.within(context_length))

    def describe(self) -> str:
        return f"{self.heads} heads over latents of {self.latent_size}"

    def take(self, take: "Taker") -> None:
        heads, plain, turned = self.heads, self.plain_size, self._rope_size
        if self.latent_size % PACK_ROWS or self.value_size % PACK_ROWS:
            raise ModelError(f"Relume runs MLA only with latents and values whose sizes are multiples of {PACK_ROWS}.")
        # Both matrices get the rows that rope turns first, which is where `deinterleave` wants them.
        latent_end = self.latent_size + turned
        take.linear("down_both", {"attn_kv_a_mqa": latent_end, "attn_q_a": self.query_rank})
        take.reorder("down_both", [(self.latent_size, turned), (0, self.latent_size), (latent_end, self.query_rank)])
        take.linear("queries", {"attn_q_b": heads * (plain + turned)}, self.query_rank)
        starts = range(0, heads * (plain + turned), plain + turned)
        take.reorder("queries", [*((start + plain, turned) for start in starts), *((start, plain) for start in starts)])
        if take.convention.interleaved:
            take.deinterleave("down_both", turned, turned)
            take.deinterleave("queries", heads * turned, turned)
        self.norm.take(take, "query_norm", "attn_q_a_norm", self.query_rank)
        self.norm.take(take, "latent_norm", "attn_kv_a_norm", self.latent_size)
        for name, parts in zip(("head_keys", "head_values"), self._head_matrices(take), strict=True):
            take.keep_matrix(name, parts)
        take.linear("attention_output", {"attn_output": take.width}, heads * self.value_size)

    def _head_matrices(self, take: "Taker") -> tuple[list["SourceRows"], list["SourceRows"]]:
        """Each head's from its query to the latent, and from the latent to its value."""
        heads, latent, plain, value = self.heads, self.latent_size, self.plain_size, self.value_size
        if not take.has("attn_kv_b.weight"):
            keys = take.rows("attn_k_b.weight", heads, latent, plain)
            return [keys], [take.rows("attn_v_b.weight", heads, value, latent)]
        both = take.rows("attn_kv_b.weight", heads * (plain + value), latent)
        if not both.type.is_float:
            raise ModelError("The model's attn_kv_b is quantised whole; use a newer GGUF, with attn_k_b and attn_v_b.")
        starts = range(0, both.rows, plain + value)
        values = [both.section(start + plain, value) for start in starts]
        return [both.section(start, plain).transposed(1) for start in starts], values

    def mix(self, scope: Scope, x: Rows, context: Context) -> Rows:
        assert context.batch and context.cache
        ops, heads, turned, table = scope.ops, self.heads, self._rope_size, context.rope_tables[self.rope]
        k_turned, latent, q = ops.split(scope.linear(x, "down_both"), (turned, self.latent_size, self.query_rank))
        key = ops.join([self.norm.forward(scope, latent, "latent_norm"), ops.rope(k_turned, table, turned)])
        ops.store_kv(key, key, context.batch, context.cache)

        q = scope.linear(self.norm.forward(scope, q, "query_norm"), "queries")
        q_turned, q_plain = ops.split(q, (heads * turned, heads * self.plain_size))
        q_latent = ops.split(ops.head_linear(q_plain, scope.weight("head_keys"), heads), [self.latent_size] * heads)
        q_turned = ops.split(ops.rope(q_turned, table, turned), [turned] * heads)
        q = ops.join(list(chain.from_iterable(zip(q_latent, q_turned, strict=True))))
        scale = (self.plain_size + turned) ** -0.5
        attention = Attention(self.latent_size + turned, scale, logit_rows_only=context.last)
        return ops.attend(q, attention, context.batch, context.cache)

    def project(self, scope: Scope, mixed: Rows) -> Rows:
        return scope.linear(scope.ops.head_linear(mixed, scope.weight("head_values"), self.heads), "attention_output")
