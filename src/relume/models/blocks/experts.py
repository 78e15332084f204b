"""A routed mixture of experts, each a gated feed-forward network."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from relume.backends.backend import PACK_ROWS
from relume.backends.ops import Activation, Rows
from relume.models.blocks.block import Scope
from relume.models.blocks.feed_forward import Dense
from relume.types.errors import ModelError

if TYPE_CHECKING:
    from relume.formats.rows import SourceRows
    from relume.models.conventions import Taker

_ROLES = ("gate", "up", "down")


@dataclass(frozen=True, slots=True)
class Experts:
    count: int
    used: int  # by a token
    inner_width: int  # of each
    activation: Activation = "silu"
    renormalise: bool = True  # whether the chosen experts' probabilities are scaled to sum to one
    shared: Dense | None = None  # an expert for every token, behind a sigmoid gate

    @property
    def routed(self) -> bool:
        return True

    def take(self, take: "Taker") -> None:
        if self.inner_width % PACK_ROWS or take.width % PACK_ROWS:
            raise ModelError(
                f"The model's experts are {take.width} by {self.inner_width}; "
                f"Relume runs only multiples of {PACK_ROWS}."
            )
        take.keep_matrix("router", [take.rows("ffn_gate_inp.weight", self.count, take.width)])
        for role, parts in zip(_ROLES, self._stacks(take), strict=True):
            if len({part.type for part in parts}) > 1:
                raise ModelError(
                    f"The {role} matrices of the experts in {take.source}* differ in type; convert the model again."
                )
            take.keep_matrix("experts." + role, parts)
        if self.shared:
            take.squeeze("ffn_gate_inp_shexp.weight")
            take.keep_matrix("shared.router", [take.rows("ffn_gate_inp_shexp.weight", take.width)])
            self.shared.take(take.under("shared."), "_shexp")

    def _stacks(self, take: "Taker") -> list[list["SourceRows"]]:
        """For each role, the rows of all experts, one after another."""
        count, inner, width = self.count, self.inner_width, take.width
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        if take.has("ffn_gate.0.weight"):
            return [
                [take.rows(f"ffn_{role}.{expert}.weight", *shapes[role]) for expert in range(count)] for role in _ROLES
            ]
        if take.has("ffn_gate_exps.weight"):
            return [[take.rows(f"ffn_{role}_exps.weight", count, *shapes[role])] for role in _ROLES]
        merged = take.rows("ffn_gate_up_exps.weight", count, 2 * inner, width)  # each expert's gate, then its up
        halves = [merged.section(start, inner) for start in range(0, merged.rows, inner)]
        return [halves[0::2], halves[1::2], [take.rows("ffn_down_exps.weight", count, width, inner)]]

    def forward(self, scope: Scope, x: Rows) -> Rows:
        ops = scope.ops
        choices, weights = ops.route(scope.linear(x, "router"), self.used, self.renormalise)
        gate, up = (ops.routed_linear(x, scope.weight(name), choices) for name in ("experts.gate", "experts.up"))
        outputs = ops.routed_linear(ops.activate(gate, self.activation, up), scope.weight("experts.down"), choices)
        routed = ops.mix(outputs, weights)
        if not self.shared:
            return routed
        share = ops.activate(scope.linear(x, "shared.router"), "sigmoid")
        return ops.add(routed, ops.mix(self.shared.forward(scope.under("shared."), x), share))
