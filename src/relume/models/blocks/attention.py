"""Attention with grouped queries: over a decoder's cache, or among an encoder's rows."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from relume.backends.caches import KVGroup
from relume.backends.ops import Attention, Ops, Rows
from relume.models.blocks.block import Context, Scope
from relume.models.blocks.norm import Norm
from relume.models.blocks.rope import Rope
from relume.types.errors import ModelError

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class SelfAttention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None = None
    window: int = 0  # 0 is no limit
    softcap: float = 0.0
    head_norm: Norm | None = None  # on each head's queries and keys
    gated: bool = False  # whether each query comes with a sigmoid gate for its result

    @property
    def cache_group(self) -> KVGroup:
        return KVGroup(1, self.kv_heads, self.head_size, self.window)

    def within(self, context_length: int) -> Self:
        window = self.window if self.window < context_length else 0
        return replace(self, window=window, rope=self.rope and self.rope.within(context_length))

    def describe(self) -> str:
        return f"{self.heads} heads ({self.kv_heads} for KV)" + (f" over {self.window:,} tokens" if self.window else "")

    def take(self, take: "Taker") -> None:
        q_width, kv_width = self.heads * self.head_size, self.kv_heads * self.head_size
        heights = {"attn_q": 2 * q_width if self.gated else q_width, "attn_k": kv_width, "attn_v": kv_width}
        take.fused("qkv", "attn_qkv", heights)
        if take.convention.interleaved:
            # `Ops.rope` pairs a head's halves, so give Q and K back the row order that they had before GGUF.
            if self.rope and 2 * len(self.rope.frequencies) != self.head_size:
                raise ModelError("The model's rope covers only part of a head, which its architecture does not allow.")
            take.deinterleave("qkv", q_width + kv_width, self.head_size)
        if self.gated:  # files have each head's gate after its query
            heads = [(head * self.head_size, self.head_size) for head in range(2 * self.heads)]
            take.reorder("qkv", [*heads[0::2], *heads[1::2], (2 * q_width, 2 * kv_width)])
        if self.head_norm:
            self.head_norm.take(take, "q_norm", "attn_q_norm", self.head_size)
            self.head_norm.take(take, "k_norm", "attn_k_norm", self.head_size)
        take.linear("attention_output", {"attn_output": take.width}, q_width)

    def mix(self, scope: Scope, x: Rows, context: Context) -> Rows:
        ops, q_width, kv_width = scope.ops, self.heads * self.head_size, self.kv_heads * self.head_size
        gate_widths = [q_width] if self.gated else []
        q, *gates, k, v = ops.split(scope.linear(x, "qkv"), [q_width, *gate_widths, kv_width, kv_width])
        if self.head_norm:
            q, k = self.head_norm.forward(scope, q, "q_norm"), self.head_norm.forward(scope, k, "k_norm")
        if self.rope:
            table = context.rope_tables[self.rope]
            q, k = ops.rope(q, table, self.head_size), ops.rope(k, table, self.head_size)
        attended = self._attend(ops, q, k, v, context)
        return ops.activate(gates[0], "sigmoid", attended) if self.gated else attended

    def project(self, scope: Scope, mixed: Rows) -> Rows:
        return scope.linear(mixed, "attention_output")

    def _attend(self, ops: Ops, q: Rows, k: Rows, v: Rows, context: Context) -> Rows:
        if context.spans:
            attention = Attention(self.head_size, self.scale, softcap=self.softcap)
            return ops.full_attention(q, k, v, attention, *context.spans[self.window])
        assert context.batch and context.cache
        ops.store_kv(k, v, context.batch, context.cache)
        attention = Attention(self.head_size, self.scale, self.window, self.softcap, logit_rows_only=context.last)
        return ops.attend(q, attention, context.batch, context.cache)
