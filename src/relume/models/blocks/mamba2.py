"""Mamba-2: a head keeps one matrix, which fades and gains each token by a step that the token chooses."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from relume.backends.caches import StateGroup
from relume.backends.ops import Rows, StateSpace
from relume.models.blocks.block import Context, Scope

if TYPE_CHECKING:
    from relume.models.conventions import Taker

_RECENT_INPUTS, _MATRICES = range(2)  # the parts of a layer's state


@dataclass(frozen=True, slots=True)
class Mamba2:
    heads: int
    head_size: int
    state_size: int
    groups: int  # of consecutive heads, which write and read their states alike and are normalised together
    taps: int  # of the causal convolution before the recurrence
    norm_epsilon: float
    taps_have_bias: bool = True
    least_step: float = 0.0

    @property
    def rope(self) -> None:
        return None

    @property
    def cache_source(self) -> None:
        return None

    @property
    def cache_group(self) -> StateGroup:
        return StateGroup(1, ((self.taps - 1) * sum(self._convolved_widths), self._inner_width * self.state_size))

    @property
    def _inner_width(self) -> int:
        return self.heads * self.head_size

    @property
    def _convolved_widths(self) -> tuple[int, int, int]:
        """Of the values, and of the vectors that write and read them: the paper's x, B and C."""
        return self._inner_width, self.groups * self.state_size, self.groups * self.state_size

    def within(self, context_length: int) -> Self:
        return self

    def describe(self) -> str:
        return f"Mamba-2 of {self.heads} heads"

    def take(self, take: "Taker") -> None:
        inner, convolved = self._inner_width, sum(self._convolved_widths)
        take.linear("mamba_input", {"ssm_in": inner + convolved + self.heads})
        take.keep_vector("taps", _squeezed(take, "ssm_conv1d.weight", convolved, self.taps).T.ravel())
        if self.taps_have_bias:
            take.keep_vector("taps.bias", take.values("ssm_conv1d.bias", convolved))
        take.keep_vector("dt_bias", take.values("ssm_dt.bias", self.heads))
        take.keep_vector("skip", _squeezed(take, "ssm_d", self.heads))
        if "ssm_a_log" in take.convention.names:
            take.keep_vector("rates", -np.exp(take.values("ssm_a_log", self.heads)))
            norm = take.values("ssm_norm.weight", inner)
        else:
            take.keep_vector("rates", _squeezed(take, "ssm_a", self.heads))
            norm = _squeezed(take, "ssm_norm.weight", self.groups, inner // self.groups).ravel()
        if self.groups == 1:
            take.keep_vector("group_norm", norm)
        else:  # `Ops.rms_norm` gives all groups the same weights
            take.keep_vector("group_norm", np.ones(inner // self.groups, np.float32))
            take.keep_vector("norm_factors", norm)
        take.linear("mamba_output", {"ssm_out": take.width}, inner)

    def mix(self, scope: Scope, x: Rows, context: Context) -> Rows:
        assert context.cache
        ops, widths = scope.ops, self._convolved_widths
        gate, inputs, dt = ops.split(scope.linear(x, "mamba_input"), (self._inner_width, sum(widths), self.heads))
        convolved = ops.causal_conv(inputs, scope.weight("taps"), None, context.cache, _RECENT_INPUTS)
        if self.taps_have_bias:
            convolved = ops.scale_columns(convolved, None, scope.weight("taps.bias"))
        values, writes, reads = ops.split(ops.activate(convolved, "silu"), widths)
        rates, dt_bias, skip = (scope.weight(name) for name in ("rates", "dt_bias", "skip"))
        space = StateSpace(self.state_size, rates, dt_bias, skip, self.least_step)
        return ops.activate(gate, "silu", ops.state_space(values, writes, reads, dt, space, context.cache, _MATRICES))

    def project(self, scope: Scope, mixed: Rows) -> Rows:
        normed = scope.ops.rms_norm(mixed, scope.weight("group_norm"), self.norm_epsilon)
        if self.groups > 1:
            normed = scope.ops.scale_columns(normed, scope.weight("norm_factors"))
        return scope.linear(normed, "mamba_output")


def _squeezed(take: "Taker", source: str, *shape: int) -> NDArray[np.float32]:
    """A small tensor, whatever dimensions of one its writer gave it."""
    take.squeeze(source)
    return take.values(source, *(size for size in shape if size != 1)).reshape(shape)
