"""What to make of a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from relume.text.spec import TokenizerSpec

if TYPE_CHECKING:
    from relume.formats.rows import SourceRows


class PlannedWeights(Protocol):
    """The weights of a decoder or of a vision tower, still in their files."""

    @property
    def matrices(self) -> Mapping[str, Sequence["SourceRows"]]: ...

    @property
    def vectors(self) -> Mapping[str, NDArray[np.float32]]: ...


class Recipe(NamedTuple):
    plan: PlannedWeights
    details: dict[str, Any]  # whatever else is needed to run the weights, as JSON can hold it
    tokenizer: TokenizerSpec | None = None
    keep_types: bool = False  # whatever `quantize` says
