"""The blocks of Gemma 4's vision tower. Each matrix may come with bounds on what it reads and on what it makes."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from relume.backends.ops import Rows
from relume.formats.reordered_rows import reordered
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.block import Context, Scope
from relume.models.blocks.feed_forward import Dense
from relume.types.errors import ModelError

if TYPE_CHECKING:
    from relume.models.conventions import Taker

_UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True, slots=True)
class Clip:
    """The least and the greatest value on each side of a product."""

    inputs: tuple[float, float] = _UNBOUNDED
    outputs: tuple[float, float] = _UNBOUNDED

    @classmethod
    def read(cls, take: "Taker", source: str) -> "Clip":
        """Takes the matrix's four bounds, if it has any."""
        if not take.has(source + ".input_min"):
            return cls()
        return cls(_bounds(take, source + ".input"), _bounds(take, source + ".output"))

    def linear(self, scope: Scope, x: Rows, name: str) -> Rows:
        return _clamp(scope, scope.linear(_clamp(scope, x, self.inputs), name), self.outputs)


@dataclass(frozen=True, slots=True)
class ClippedAttention(SelfAttention):
    """In the file, each half of a head is turned by one axis, and has its own rope pairs."""

    clips: tuple[Clip, ...] = ()  # of queries, keys, values and the output

    def take(self, take: "Taker") -> None:
        assert self.head_norm and self.value_norm
        # With its middle quarters swapped, a head has its pairs where `Ops.rope` looks for them.
        order = np.arange(self.head_size).reshape(2, 2, -1).swapaxes(0, 1).ravel()
        for name, heads in ("q", self.heads), ("k", self.kv_heads):
            rows = np.arange(heads * self.head_size).reshape(heads, -1)[:, order].ravel()
            take.keep_matrix(name, [reordered(take.rows(f"attn_{name}.weight", len(rows), take.width), rows)])
            take.keep_vector(f"{name}_norm", take.values(f"attn_{name}_norm.weight", self.head_size)[order])
        take.linear("v", {"attn_v": self.kv_heads * self.head_size})
        self.value_norm.take(take, "v_norm", "attn_v_norm", self.head_size)
        take.linear("attention_output", {"attn_output": take.width}, self.heads * self.head_size)

    def mix(self, scope: Scope, x: Rows, context: Context) -> Rows:
        assert self.value_norm
        q, k, v = (clip.linear(scope, x, name) for clip, name in zip(self.clips, "qkv", strict=False))
        q, k = self._turn(scope, q, "q_norm", context), self._turn(scope, k, "k_norm", context)
        return self.attend(scope, x, q, [k, self.value_norm.forward(scope, v, "v_norm")], context)

    def project(self, scope: Scope, mixed: Rows) -> Rows:
        return self.clips[-1].linear(scope, mixed, "attention_output")


@dataclass(frozen=True, slots=True)
class ClippedDense(Dense):
    clips: tuple[Clip, ...] = ()  # of the gate, up and down

    def take(self, take: "Taker", suffix: str = "") -> None:
        for role in ("gate", "up"):
            take.linear(role, {f"ffn_{role}{suffix}": self.inner_width})
        take.linear("down", {f"ffn_down{suffix}": take.width}, self.inner_width)

    def forward(self, scope: Scope, x: Rows) -> Rows:
        gate, up, down = self.clips
        inner = scope.ops.activate(gate.linear(scope, x, "gate"), self.activation, up.linear(scope, x, "up"))
        return down.linear(scope, inner, "down")


def _bounds(take: "Taker", side: str) -> tuple[float, float]:
    low, high = (float(take.values(f"{side}_{end}", 1)[0]) for end in ("min", "max"))
    if not low <= high:
        raise ModelError(f"Tensor {take.spell(side + '_min')!r} must be at most its maximum; download the model again.")
    return low, high


def _clamp(scope: Scope, x: Rows, bounds: tuple[float, float]) -> Rows:
    return x if bounds == _UNBOUNDED else scope.ops.clamp(x, *bounds)
