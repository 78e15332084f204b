"""What a model needs from its files: enough to convert it, with no matrix read yet."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from relume.formats.rows import SourceRows
from relume.models.decoder import DecoderConfig
from relume.models.drafting import DraftHead
from relume.models.metadata import Metadata
from relume.models.weights import Weights


@dataclass(frozen=True, slots=True)
class ModelPlan:
    """A decoder's config and its weights, under the names that `Decoder` asks for."""

    config: DecoderConfig
    matrices: dict[str, list[SourceRows]]
    vectors: dict[str, NDArray[np.float32]]


@dataclass(frozen=True, slots=True)
class HeadPlan:
    head: DraftHead
    matrices: dict[str, list[SourceRows]]
    vectors: dict[str, NDArray[np.float32]]


class HeadFamily(NamedTuple):
    """How to find and take the draft head in files of one architecture."""

    decoders: tuple[str, ...]  # the architectures that it drafts for
    is_present: Callable[[Metadata, Weights], bool]
    is_alone: Callable[[Metadata, Weights], bool]  # with no decoder beside it
    take: Callable[[Metadata, Weights, DecoderConfig], DraftHead]  # for this decoder
