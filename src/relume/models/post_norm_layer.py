"""The layer of the original transformer, and of BERT."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from relume.backends.ops import Rows
from relume.models.blocks.block import Context, Scope
from relume.models.layer import Layer

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class PostNormLayer(Layer):
    """Each branch reads the rows as they are, and the sum of the two is normed."""

    def take(self, take: "Taker") -> None:
        assert self.feed_forward
        self.mixer.take(take)
        self.norm.take(take, "mixer_norm", "attn_output_norm")
        self.feed_forward.take(take)
        self.norm.take(take, "feed_forward_norm", "layer_output_norm")

    def forward(self, scope: Scope, x: Rows, context: Context) -> Rows:
        assert self.feed_forward
        ops = scope.ops
        mixed = context.going_on(ops, self.mixer.mix(scope, x, context))
        x = self.norm.forward(scope, ops.add(context.going_on(ops, x), self.mixer.project(scope, mixed)), "mixer_norm")
        return self.norm.forward(scope, ops.add(x, self.feed_forward.forward(scope, x)), "feed_forward_norm")
