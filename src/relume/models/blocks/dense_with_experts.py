"""Gemma 4's mixture: a dense network beside the experts, with norms of their own before and after each."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from relume.backends.ops import Rows
from relume.models.blocks.block import Scope
from relume.models.blocks.experts import Experts
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.norm import Norm

if TYPE_CHECKING:
    from relume.models.conventions import Taker

_NORMS = {
    "dense_norm": "ffn_norm",
    "post_dense_norm": "post_ffw_norm_1",
    "experts_norm": "pre_ffw_norm_2",
    "post_experts_norm": "post_ffw_norm_2",
}


@dataclass(frozen=True, slots=True)
class DenseWithExperts:
    """Its layer must hand it the rows as they are: see `Layer.norms_feed_forward`."""

    dense: Dense
    experts: Experts
    norm: Norm

    @property
    def mixture(self) -> Experts:
        return self.experts

    def take(self, take: "Taker") -> None:
        self.dense.take(take)
        self.experts.take(take)
        for name, source in _NORMS.items():
            self.norm.take(take, name, source)
        take.keep_vector("router_norm", take.values("ffn_gate_inp.scale", take.width) * take.width**-0.5)

    def forward(self, scope: Scope, x: Rows) -> Rows:
        normed = self.norm.forward
        dense = self.dense.forward(scope, normed(scope, x, "dense_norm"))
        choices, weights = self.experts.choose(scope, normed(scope, x, "router_norm"))
        routed = self.experts.run(scope, normed(scope, x, "experts_norm"), choices, weights)
        return scope.ops.add(normed(scope, dense, "post_dense_norm"), normed(scope, routed, "post_experts_norm"))
