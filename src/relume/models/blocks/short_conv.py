"""LFM's mixer: a convolution over the last few tokens, with a gate before it and a gate after."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from relume.backends.caches import StateGroup
from relume.backends.ops import Rows
from relume.models.blocks.block import Context, Scope

if TYPE_CHECKING:
    from relume.models.conventions import Taker

_RECENT_INPUTS = 0  # the only part of a layer's state


@dataclass(frozen=True, slots=True)
class ShortConv:
    width: int  # the model's
    taps: int
    taps_have_bias: bool = False

    @property
    def rope(self) -> None:
        return None

    @property
    def cache_source(self) -> None:
        return None

    @property
    def cache_group(self) -> StateGroup:
        return StateGroup(1, ((self.taps - 1) * self.width,))

    def within(self, context_length: int) -> Self:
        return self

    def describe(self) -> str:
        return f"convolution over {self.taps} tokens"

    def take(self, take: "Taker") -> None:
        take.linear("conv_input", {"shortconv.in_proj": 3 * self.width})
        take.squeeze("shortconv.conv.weight")
        take.keep_vector("taps", take.values("shortconv.conv.weight", self.width, self.taps).T.ravel())
        if self.taps_have_bias:
            take.keep_vector("taps.bias", take.values("shortconv.conv.bias", self.width))
        take.linear("conv_output", {"shortconv.out_proj": self.width})

    def mix(self, scope: Scope, x: Rows, context: Context) -> Rows:
        assert context.cache
        ops = scope.ops
        gate_before, gate_after, values = ops.split(scope.linear(x, "conv_input"), [self.width] * 3)
        values = ops.activate(gate_before, "identity", values)
        values = ops.causal_conv(values, scope.weight("taps"), None, context.cache, _RECENT_INPUTS)
        if self.taps_have_bias:
            values = ops.scale_columns(values, None, scope.weight("taps.bias"))
        return ops.activate(gate_after, "identity", values)

    def project(self, scope: Scope, mixed: Rows) -> Rows:
        return scope.linear(mixed, "conv_output")
