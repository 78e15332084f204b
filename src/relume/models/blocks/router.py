"""How a mixture chooses a token's experts, and weighs them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from relume.backends.ops import Choices, Rows, Scoring
from relume.models.blocks.block import Scope

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class Router:
    sigmoid: bool = False  # of each logit alone, in place of their softmax
    preferences: bool = False  # whether each expert has a number that counts in the choice, but not in its weight
    scale: float = 1.0  # of all weights
    learned_scales: bool = False  # whether each expert has one more of its own

    def take(self, take: "Taker", experts: int) -> None:
        take.linear("router", {"ffn_gate_inp": experts})
        if self.preferences:
            take.keep_vector("preferences", take.values("exp_probs_b.bias", experts))
        if self.learned_scales:
            take.keep_vector("expert_scales", self.scale * take.values("ffn_down_exps.scale", experts))
        elif self.scale != 1:
            take.keep_vector("expert_scales", np.full(experts, self.scale, np.float32))

    def choose(self, scope: Scope, x: Rows, used: int, renormalise: bool) -> tuple[Choices, Rows]:
        scoring = Scoring(self.sigmoid, scope.optional("preferences"), scope.optional("expert_scales"))
        return scope.ops.route(scope.linear(x, "router"), used, renormalise, scoring)
