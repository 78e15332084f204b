"""LoRA adapters as a back end is given them, and the slots through which a recorded pass finds them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

ADAPTER_SLOTS = 16  # the most adapters in one pass, as in csrc/kernels/low_rank.h

PackedAdapter: TypeAlias = Any  # from `Backend.adapter`


class LowRank(NamedTuple):
    """Adds `scale * up @ down` to consecutive rows of a matrix."""

    down: NDArray[np.float32]  # (rank, columns)
    up: NDArray[np.float32]  # (rows, rank)
    scale: float
    first_row: int = 0


Updates: TypeAlias = Mapping[str, Sequence[LowRank]]  # by the name of the matrix


class AdapterSlots(Protocol):
    def fill(self, adapters: Sequence[PackedAdapter]) -> None:
        """For the passes from now on, also those that are recorded already. The other slots become empty."""
