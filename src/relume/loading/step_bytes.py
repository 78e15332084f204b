"""How many bytes of weights a token reads. That is most of a decoding step's time."""

from typing import TYPE_CHECKING, NamedTuple

from relume.loading.recipe import PlannedWeights
from relume.loading.type_mix import target_types

if TYPE_CHECKING:
    from relume.models.blocks.experts import Experts


class StepBytes(NamedTuple):
    layers: int = 0  # what all of a step's tokens share
    experts: int = 0  # of those that one token is routed to
    output: int = 0  # the matrix that gives the logits


def step_bytes(plan: PlannedWeights, mixture: "Experts | None", quantize: str | None) -> StepBytes:
    sizes = {
        name: sum(
            part.rows * kind.row_bytes(part.columns)
            for part, kind in zip(parts, target_types(plan, name, quantize), strict=True)
        )
        for name, parts in plan.matrices.items()
    }
    output = sizes.pop("output", sizes.get("embedding", 0))
    tables = sum(size for name, size in sizes.items() if name.endswith(("embedding", "positions")))
    experts = sum(size for name, size in sizes.items() if "experts." in name)
    routed = experts * mixture.used // mixture.count if mixture else 0
    return StepBytes(sum(sizes.values()) - tables - experts, routed, output)
