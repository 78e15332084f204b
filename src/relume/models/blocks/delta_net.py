"""Gated DeltaNet: in place of every token's key and value, a head keeps one matrix that it corrects as it reads."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from relume.backends.caches import StateGroup
from relume.backends.ops import Activation, DeltaRule, Rows
from relume.models.blocks.block import Context, Scope

if TYPE_CHECKING:
    from relume.models.conventions import Taker

_RECENT_INPUTS, _MATRICES, SPARE_STATE = range(3)  # the parts of a layer's state


@dataclass(frozen=True, slots=True)
class DeltaNet:
    key_heads: int
    value_heads: int  # a multiple of the key heads
    key_size: int
    value_size: int
    taps: int  # of the causal convolution that queries, keys and values go through
    norm_epsilon: float
    # GGUF files have the value heads in another order. Putting them back would move a quantised matrix's columns.
    tiled: bool = False
    gate: Activation = "silu"
    spare_state: int = 0  # values that it keeps for another block of its layer

    @property
    def rope(self) -> None:
        return None

    @property
    def cache_source(self) -> None:
        return None

    @property
    def cache_group(self) -> StateGroup:
        matrices = self.value_heads * self.key_size * self.value_size
        sizes = (self.taps - 1) * sum(self._qkv_widths), matrices
        return StateGroup(1, (*sizes, self.spare_state) if self.spare_state else sizes)

    @property
    def _qkv_widths(self) -> tuple[int, int, int]:
        return self.key_heads * self.key_size, self.key_heads * self.key_size, self.value_heads * self.value_size

    def within(self, context_length: int) -> Self:
        return self

    def describe(self) -> str:
        return f"Gated DeltaNet of {self.value_heads} heads"

    def take(self, take: "Taker") -> None:
        heads, qkv_width, gate_width = self.value_heads, sum(self._qkv_widths), self._qkv_widths[2]
        take.fused("qkv_gate", "attn_qkv_gate", {"attn_qkv": qkv_width, "attn_gate": gate_width})
        take.fused("beta_alpha", "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
        take.squeeze("ssm_conv1d.weight")
        take.keep_vector("taps", take.values("ssm_conv1d.weight", qkv_width, self.taps).T.ravel())
        take.keep_vector("dt_bias", take.values("ssm_dt" if take.has("ssm_dt") else "ssm_dt.bias", heads))
        if "ssm_a_log" in take.convention.names:
            take.keep_vector("rates", -np.exp(take.values("ssm_a_log", heads)))
        else:
            take.keep_vector("rates", take.values("ssm_a", heads))
        take.keep_vector("head_norm", take.values("ssm_norm.weight", self.value_size))  # never stored with an offset
        take.linear("delta_output", {"ssm_out": take.width}, gate_width)

    def mix(self, scope: Scope, x: Rows, context: Context) -> Rows:
        assert context.cache
        ops, widths = scope.ops, self._qkv_widths
        qkv, gate = ops.split(scope.linear(x, "qkv_gate"), (sum(widths), widths[2]))
        beta, alpha = ops.split(scope.linear(x, "beta_alpha"), (self.value_heads, self.value_heads))
        q, k, v = ops.split(ops.causal_conv(qkv, scope.weight("taps"), "silu", context.cache, _RECENT_INPUTS), widths)
        rule = DeltaRule(self.key_size, self.value_size, scope.weight("rates"), scope.weight("dt_bias"), self.tiled)
        read = ops.delta_rule(q, k, v, alpha, beta, rule, context.cache, _MATRICES)
        return ops.activate(gate, self.gate, ops.rms_norm(read, scope.weight("head_norm"), self.norm_epsilon))

    def project(self, scope: Scope, mixed: Rows) -> Rows:
        return scope.linear(mixed, "delta_output")
