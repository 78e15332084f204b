"""Experts that work in a narrower space than the model's. The router and the shared expert see the whole rows."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from relume.backends.ops import Choices, Rows
from relume.models.blocks.block import Scope
from relume.models.blocks.experts import Experts

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class LatentExperts(Experts):
    latent_width: int = field(kw_only=True)

    def take_experts(self, take: "Taker") -> None:
        take.linear("latent_down", {"ffn_latent_down": self.latent_width})
        Experts.take_experts(self, replace(take, width=self.latent_width))
        take.linear("latent_up", {"ffn_latent_up": take.width}, self.latent_width)

    def run(self, scope: Scope, x: Rows, choices: Choices, weights: Rows) -> Rows:
        routed = Experts.run(self, scope, scope.linear(x, "latent_down"), choices, weights)
        return scope.linear(routed, "latent_up")
