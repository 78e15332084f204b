"""Stacked experts whose matrices are stored as (inputs, outputs), as Qwen3-VL's were published."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from relume.models.blocks.experts import Experts
from relume.models.metadata import MAX_WIDTH

if TYPE_CHECKING:
    from relume.formats.rows import SourceRows
    from relume.models.conventions import Taker

_GATE_UP, _DOWN = "ffn_gate_up_exps.weight", "ffn_down_exps.weight"


@dataclass(frozen=True, slots=True)
class MaybeTransposedExperts(Experts):
    """transformers now saves them the usual way round, under the same names, so only their shapes tell."""

    def stacks(self, take: "Taker") -> dict[str, list["SourceRows"]]:
        count, inner, width = self.count, self.inner_width, take.width
        if not (take.has(_GATE_UP) and self._is_transposed(take)):
            return Experts.stacks(self, take)
        merged = take.weights.take_transposed(take.spell(_GATE_UP), count, 2 * inner, width)
        return self._unmerged(merged, take.weights.take_transposed(take.spell(_DOWN), count, width, inner))

    def _is_transposed(self, take: "Taker") -> bool:
        """By both stacks, since either may be square."""
        columns = [take.weights.height(take.spell(name), MAX_WIDTH, axis=-1) for name in (_GATE_UP, _DOWN)]
        return columns == [2 * self.inner_width, take.width]
