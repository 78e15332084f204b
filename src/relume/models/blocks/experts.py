"""A routed mixture of experts, each a feed-forward network."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from relume.backends.backend import PACK_ROWS
from relume.backends.ops import Activation, Choices, Rows
from relume.models.blocks.block import Scope
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.router import Router
from relume.types.errors import ModelError

if TYPE_CHECKING:
    from relume.formats.rows import SourceRows
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class Experts:
    count: int
    used: int  # by a token
    inner_width: int  # of each
    activation: Activation = "silu"
    renormalise: bool = True  # whether the chosen experts' probabilities are scaled to sum to one
    shared: Dense | None = None  # an expert for every token
    shared_has_gate: bool = True  # a sigmoid, on its result
    gated: bool = True
    router: Router = field(default_factory=Router)

    @property
    def mixture(self) -> "Experts":
        return self

    def take(self, take: "Taker") -> None:
        self.router.take(take, self.count)
        self.take_experts(take)
        if self.shared:
            self.shared.take(take.under("shared."), "_shexp")
        if self.shared and self.shared_has_gate:
            take.squeeze("ffn_gate_inp_shexp.weight")
            take.keep_matrix("shared.router", [take.rows("ffn_gate_inp_shexp.weight", take.width)])

    def take_experts(self, take: "Taker") -> None:
        if self.inner_width % PACK_ROWS or take.width % PACK_ROWS:
            raise ModelError(
                f"The model's experts are {take.width} by {self.inner_width}; "
                f"Relume runs only multiples of {PACK_ROWS}."
            )
        for role, parts in self.stacks(take).items():
            if len({part.type for part in parts}) > 1:
                raise ModelError(
                    f"The {role} matrices of the experts in {take.source}* differ in type; convert the model again."
                )
            take.keep_matrix("experts." + role, parts)

    def stacks(self, take: "Taker") -> dict[str, list["SourceRows"]]:
        """For each role, the rows of all experts, one after another."""
        count, inner, width = self.count, self.inner_width, take.width
        shapes = ({"gate": (inner, width)} if self.gated else {}) | {"up": (inner, width), "down": (width, inner)}
        if take.has("ffn_up.0.weight"):
            return {
                role: [take.rows(f"ffn_{role}.{expert}.weight", *shape) for expert in range(count)]
                for role, shape in shapes.items()
            }
        if take.has("ffn_up_exps.weight") or not self.gated:
            return {role: [take.rows(f"ffn_{role}_exps.weight", count, *shape)] for role, shape in shapes.items()}
        merged = take.rows("ffn_gate_up_exps.weight", count, 2 * inner, width)
        return self._unmerged(merged, take.rows("ffn_down_exps.weight", count, width, inner))

    def _unmerged(self, merged: "SourceRows", down: "SourceRows") -> dict[str, list["SourceRows"]]:
        """`merged` has each expert's gate, and then its up."""
        halves = [merged.section(start, self.inner_width) for start in range(0, merged.rows, self.inner_width)]
        return {"gate": halves[0::2], "up": halves[1::2], "down": [down]}

    def forward(self, scope: Scope, x: Rows) -> Rows:
        ops, routed = scope.ops, self.run(scope, x, *self.choose(scope, x))
        if not self.shared:
            return routed
        shared = self.shared.forward(scope.under("shared."), x)
        if self.shared_has_gate:
            shared = ops.mix(shared, ops.activate(scope.linear(x, "shared.router"), "sigmoid"))
        return ops.add(routed, shared)

    def choose(self, scope: Scope, x: Rows) -> tuple[Choices, Rows]:
        return self.router.choose(scope, x, self.used, self.renormalise)

    def run(self, scope: Scope, x: Rows, choices: Choices, weights: Rows) -> Rows:
        """The weighted sum of the chosen experts' results."""

        def product(x: Rows, name: str) -> Rows:
            return scope.ops.routed_linear(x, scope.weight(name), choices, scope.optional(name + ".bias"))

        if self.gated:
            inner = self.gate(scope, product(x, "experts.gate"), product(x, "experts.up"))
        else:
            inner = scope.ops.activate(product(x, "experts.up"), self.activation)
        return scope.ops.mix(product(inner, "experts.down"), weights)

    def gate(self, scope: Scope, gate: Rows, up: Rows) -> Rows:
        return scope.ops.activate(gate, self.activation, up)
