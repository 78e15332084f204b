"""All that the engine is told of a request."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from relume.engine.pictures import Pictures
from relume.text.incremental import IncrementalDecoder
from relume.types.generation_config import GenerationConfig

if TYPE_CHECKING:
    from relume.models.encoder import PoolingMode


@dataclass(frozen=True, slots=True)
class Pooling:
    """Asks an encoder for one row: a vector, or a reranker's logits."""

    modes: tuple["PoolingMode", ...] = ()  # none are the model's own
    skipped: int = 0  # how many of the first tokens are left out of it
    normalize: bool = False
    dimensions: int | None = None  # how many of its first values are kept, before normalising
    second: int = 0  # where the second text of a pair starts among the tokens


@dataclass(frozen=True, slots=True)
class Submission:
    tokens: Sequence[int]
    config: GenerationConfig  # validated. It says what is wanted back: new tokens, or with `echo` the prompt's scores
    _: KW_ONLY
    pooling: Pooling | None = None  # for a `PoolingEngine`, which reads no config
    pictures: Pictures | None = None  # they need `Engine.attach_tower` first
    boundaries: Sequence[int] = ()  # where a later prompt is likely to part from this one, such as a message's end
    cache_salt: str = ""  # only requests with the same salt share a prefix
    caller: Hashable = None  # requests with the same one share a turn in each step; with None it has its own
    text: bool | IncrementalDecoder = True  # whether outputs need any, or the decoder to make it with
    trim: bool = True  # whether spaces and newlines before a stop string's cut are dropped
