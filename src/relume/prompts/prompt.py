"""What a text or a chat becomes, and how that goes to the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from relume.engine.pictures import Pictures
from relume.engine.submission import Submission
from relume.text.incremental import IncrementalDecoder
from relume.types.generation_config import GenerationConfig

AnswerPart = Literal["thought", "text"]


@dataclass(slots=True)
class Prompt:
    tokens: list[int]
    boundaries: Sequence[int] = ()  # positions at which a later prompt is likely to part from this one
    pictures: Pictures | None = None
    tile_counts: list[int] = field(default_factory=list)  # of each picture
    continues: AnswerPart | None = None  # where it stops, if that is inside an answer
    stop_token_ids: frozenset[int] = frozenset()  # they end its answer, beside those of the config
    # The seconds that making it took: None for what was not done.
    templating: float | None = None
    tokenization: float | None = None

    def submission(
        self, config: GenerationConfig, *, text: bool | IncrementalDecoder = True, trim: bool = True
    ) -> Submission:
        if self.stop_token_ids:
            config = config.copy()
            config.stop_token_ids = config.stop_token_ids | self.stop_token_ids
        return Submission(self.tokens, config, pictures=self.pictures, boundaries=self.boundaries, text=text, trim=trim)
