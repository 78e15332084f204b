"""What a model needs from its files: enough to convert it, with no matrix read yet."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from relume.formats.rows import SourceRows
from relume.models.decoder import DecoderConfig


@dataclass(frozen=True, slots=True)
class ModelPlan:
    """A decoder's config and its weights, under the names that `Decoder` asks for."""

    config: DecoderConfig
    matrices: dict[str, list[SourceRows]]
    vectors: dict[str, NDArray[np.float32]]
