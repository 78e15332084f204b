"""Attention within each of the texts that lie end to end in an encoder's rows."""

from dataclasses import dataclass, fields
from typing import Self

from relume.backends.ops import Attention, Rows
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.block import Context, Scope

DISTANCE_BIAS = "distance_bias"  # one for all layers


@dataclass(frozen=True, slots=True)
class PackedAttention(SelfAttention):
    """A token sees those that are less than `window` away, on either side unless the encoder is causal."""

    distance_bias: bool = False

    @classmethod
    def like(cls, attention: SelfAttention) -> Self:
        return cls(**{field.name: getattr(attention, field.name) for field in fields(attention)})

    def attend(self, scope: Scope, x: Rows, q: Rows, keys_and_values: list[Rows], context: Context) -> Rows:
        assert context.spans
        (k, v), (first, last) = keys_and_values, context.spans[self.window]
        bias = scope.weights[DISTANCE_BIAS] if self.distance_bias else None
        attention = Attention(self.head_size, self.scale, self.window, self.softcap)
        return scope.ops.full_attention(q, k, v, attention, first, last, bias)
