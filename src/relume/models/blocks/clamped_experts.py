"""gpt-oss's experts: they have biases, and their gate and up are held within a limit."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from relume.backends.ops import Rows
from relume.models.blocks.block import Scope
from relume.models.blocks.experts import Experts

if TYPE_CHECKING:
    from relume.formats.rows import SourceRows
    from relume.models.conventions import Taker

_MERGED = "ffn_gate_up_exps"  # in which gate and up take turns, row by row


@dataclass(frozen=True, slots=True)
class ClampedExperts(Experts):
    limit: float = 7.0

    def take(self, take: "Taker") -> None:
        count, inner = self.count, self.inner_width
        if take.has(_MERGED + ".weight"):
            gate, up = take.values(_MERGED + ".bias", count, 2 * inner).reshape(-1, 2).T
        else:
            gate, up = (take.values(f"ffn_{role}_exps.bias", count, inner).ravel() for role in ("gate", "up"))
        take.keep_vector("experts.gate.bias", gate.copy())
        take.keep_vector("experts.up.bias", up + 1)  # the formula adds one after the clamp; `gate` shifts that too
        take.keep_vector("experts.down.bias", take.values("ffn_down_exps.bias", count, take.width).ravel())
        Experts.take(self, take)

    def stacks(self, take: "Taker") -> dict[str, list["SourceRows"]]:
        from relume.formats.alternate_rows import every_other  # a start from the model cache does without it

        if not take.has(_MERGED + ".weight"):
            return Experts.stacks(self, take)
        merged = self._stack(take, _MERGED, 2 * self.inner_width, take.width)
        down = self._stack(take, "ffn_down_exps", take.width, self.inner_width)
        return {"gate": [every_other(merged, 0)], "up": [every_other(merged, 1)], "down": [down]}

    def _stack(self, take: "Taker", source: str, rows: int, columns: int) -> "SourceRows":
        """transformers stores floats as (inputs, outputs), and MXFP4 the usual way round."""
        name, weights = take.spell(source + ".weight"), take.weights
        read = weights.take_transposed if weights.type_of(name).is_float and not weights.exported else weights.take_rows
        return read(name, self.count, rows, columns)

    def gate(self, scope: Scope, gate: Rows, up: Rows) -> Rows:
        ops, limit = scope.ops, self.limit
        return ops.activate(ops.clamp(gate, -math.inf, limit), self.activation, ops.clamp(up, 1 - limit, 1 + limit))
