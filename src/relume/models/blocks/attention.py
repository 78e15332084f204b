"""Attention with grouped queries: over a decoder's cache, or among an encoder's rows."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

from relume.backends.caches import KVGroup
from relume.backends.ops import Attention, Rows
from relume.models.blocks.block import Context, Scope
from relume.models.blocks.norm import Norm
from relume.models.blocks.rope import Rope
from relume.types.errors import ModelError

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class QueryGrowth:
    """Queries grow with the logarithm of how many periods lie before them, which keeps attention sharp."""

    period: int
    rate: float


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
    head_gated: bool = False  # whether each head's result has one sigmoid gate
    value_norm: Norm | None = None  # on each head's values
    values_from: Literal["own", "keys"] = "own"  # the latter as they are before their norm and rope
    cache_source: int | None = None  # the earlier layer whose keys and values it reads, in place of making any
    sinks: bool = False
    query_growth: QueryGrowth | None = None
    sees_ahead: bool = True  # whether it lets a picture's tokens see each other, if the tower asks for that

    @property
    def cache_group(self) -> KVGroup:
        return KVGroup(1, self.kv_heads, self.head_size, self.window)

    def within(self, context_length: int) -> Self:
        window = self.window if self.window < context_length else 0
        return replace(self, window=window, rope=self.rope and self.rope.within(context_length))

    def describe(self) -> str:
        return f"{self.heads} heads ({self.kv_heads} for KV)" + (f" over {self.window:,} tokens" if self.window else "")

    @property
    def _heights(self) -> dict[str, int]:
        """The matrices that read the layer's input."""
        q_width, kv_width = self.heads * self.head_size, self.kv_heads * self.head_size
        heights = {"attn_q": 2 * q_width if self.gated else q_width}
        if self.cache_source is None:
            heights |= {"attn_k": kv_width} | ({"attn_v": kv_width} if self.values_from == "own" else {})
        return heights

    def take(self, take: "Taker") -> None:
        q_width, kv_width = self.heads * self.head_size, self.kv_heads * self.head_size
        if self.cache_source is not None and take.has("attn_qkv.weight"):  # it holds a K and a V that nothing reads
            take.linear("qkv", {"attn_qkv": q_width + 2 * kv_width})
            take.reorder("qkv", [(0, q_width)])
        else:
            take.fused("qkv", "attn_qkv", self._heights)
        if take.convention.interleaved:
            # `Ops.rope` pairs a head's halves, so give Q and K back the row order that they had before GGUF.
            if self.rope and 2 * len(self.rope.frequencies) != self.head_size:
                raise ModelError("The model's rope covers only part of a head, which its architecture does not allow.")
            take.deinterleave("qkv", q_width + kv_width, self.head_size)
        if self.gated:  # files have each head's gate after its query
            heads = [(head * self.head_size, self.head_size) for head in range(2 * self.heads)]
            take.reorder("qkv", [*heads[0::2], *heads[1::2], (2 * q_width, 2 * kv_width)])
        if self.head_gated:
            take.linear("head_gates", {"attn_gate": self.heads})
        if self.head_norm:
            self.head_norm.take(take, "q_norm", "attn_q_norm", self.head_size)
        if self.head_norm and self.cache_source is None:
            self.head_norm.take(take, "k_norm", "attn_k_norm", self.head_size)
        if self.value_norm and self.cache_source is None:
            self.value_norm.take(take, "v_norm", "attn_v_norm", self.head_size)
        if self.sinks:
            take.keep_vector("sinks", take.values("attn_sinks.weight", self.heads))
        take.linear("attention_output", {"attn_output": take.width}, q_width)

    def mix(self, scope: Scope, x: Rows, context: Context) -> Rows:
        ops = scope.ops
        q, *keys_and_values = ops.split(scope.linear(x, "qkv"), list(self._heights.values()))
        q, *gates = ops.split(q, [self.heads * self.head_size] * (2 if self.gated else 1))
        q = self._turn(scope, q, "q_norm", context)
        if keys_and_values:
            k, v = self._turn(scope, keys_and_values[0], "k_norm", context), keys_and_values[-1]
            keys_and_values = [k, self.value_norm.forward(scope, v, "v_norm") if self.value_norm else v]
        attended = self.attend(scope, x, q, keys_and_values, context)
        if self.head_gated:
            attended = ops.scale_parts(attended, ops.activate(scope.linear(x, "head_gates"), "sigmoid"))
        return ops.activate(gates[0], "sigmoid", attended) if self.gated else attended

    def project(self, scope: Scope, mixed: Rows) -> Rows:
        return scope.linear(mixed, "attention_output")

    def _turn(self, scope: Scope, heads: Rows, norm_name: str, context: Context) -> Rows:
        if self.head_norm:
            heads = self.head_norm.forward(scope, heads, norm_name)
        return scope.ops.rope(heads, context.rope_tables[self.rope], self.head_size) if self.rope else heads

    def attend(self, scope: Scope, x: Rows, q: Rows, keys_and_values: list[Rows], context: Context) -> Rows:
        """`x` is the layer's input, for a kind of attention that chooses its keys by it."""
        ops, batch = scope.ops, context.batch
        if context.spans:
            k, v = keys_and_values
            attention = Attention(self.head_size, self.scale, softcap=self.softcap)
            return ops.full_attention(q, k, v, attention, *context.spans[self.window])
        assert batch and context.cache
        if keys_and_values:
            k, v = keys_and_values
            ops.store_kv(k, v, batch, context.cache)
        if growth := self.query_growth:
            q = ops.scale_parts(q, ops.position_factors(batch.cache_indices, growth.period, growth.rate))
        if not self.sees_ahead:
            batch = batch._replace(last_visible=batch.cache_indices)
        attention = Attention(self.head_size, self.scale, self.window, self.softcap, logit_rows_only=context.last)
        return ops.attend(q, attention, batch, context.cache, scope.weight("sinks") if self.sinks else None)
