"""What all kinds of job share."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from itertools import pairwise, starmap

from relume.backends.backend import Draw, Drawn
from relume.engine.cache.index import shared_length
from relume.engine.cache.manager import CacheManager
from relume.engine.request import Request
from relume.engine.sequence import Sequence
from relume.sampling.answer import Answer
from relume.sampling.logits import Logits, likeliest, log_softmax
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationFinishReason as Reason

_FIRST_ECHOED_LOG_PROB = 1.0  # nothing predicts the first token; this is no log-probability, and says so


class Job(ABC):
    """It has finished when it has no sequences left."""

    def __init__(self, request: Request, root: Answer, sequence: Sequence, draft_limit: int) -> None:
        self.request, self.stats, self.rules = request, request.stats, root.rules
        self.sequences = [sequence]
        self.pictures = sequence.pictures
        self.draft_limit = draft_limit
        self.caller: Hashable = object()
        self._root = root
        self._unscored = len(sequence.tokens) - 1 if root.rules.config.echo else 0
        self._prompt_log_probs = [_FIRST_ECHOED_LOG_PROB]
        self._prompt_alternatives: list[dict[int, float]] = [{}] if root.rules.config.logprobs else []
        self._started = False

    @property
    def mask_seconds(self) -> float:
        """What its grammar is likely to take for a token."""
        return self._root.grammar.mask_seconds if self._root.grammar else 0.0

    def first_logits(self, sequence: Sequence) -> int:
        """The first position whose logits are still needed, which no cache can supply."""
        return len(sequence.tokens) - 1 - self._unscored

    def read(self, sequence: Sequence, row: Logits, cache: CacheManager) -> None:
        """Use the logits at `first_logits(sequence)`."""
        config = self.rules.config
        if self._unscored:
            log_probs = log_softmax(row)
            self._prompt_log_probs.append(float(log_probs[sequence.tokens[-self._unscored]]))
            if config.logprobs:
                self._prompt_alternatives.append(likeliest(log_probs, config.logprobs))
            self._unscored -= 1
        elif self._started:
            self._extend(sequence, row, cache)
        else:
            self._started = True
            if config.echo:
                self._root.echo(self._prompt_log_probs, self._prompt_alternatives)
            self._start(sequence, row, cache)

    def plain_draw(self, sequence: Sequence, ahead: int) -> Draw | None:
        """How a device may choose from the logits `ahead` rows after the next. None if the row itself is needed."""
        return None

    def guess(self, sequence: Sequence, row: Logits, ahead: int) -> int | None:
        """The token `ahead` places after the next, if the logits there were a draft's `row`. It changes no answer."""
        raise NotImplementedError

    def read_drawn(self, sequence: Sequence, drawn: Drawn, cache: CacheManager) -> None:
        """In place of `read`, use the token that `plain_draw` led to."""
        raise NotImplementedError

    def release(self, cache: CacheManager) -> None:
        for sequence in self.sequences:
            cache.release(sequence)

    def rewind(self) -> None:
        """Prepare to compute all sequences again, and what they have in common only once."""
        for sequence in self.sequences:
            sequence.forget_tables()
        if self.sequences and (checkpoints := self.sequences[0].checkpoints):
            computable = sorted(sequence.tokens[:-1] for sequence in self.sequences)  # a hit leaves one token
            checkpoints.add(starmap(shared_length, pairwise(computable)))

    @abstractmethod
    def take_outputs(self) -> dict[int, GenerationOutput]:
        """What is new since the last call."""

    @abstractmethod
    def cut_short(self, reason: Reason) -> None:
        """End the sequences that are under way, so that `take_outputs` gives all there is."""

    @abstractmethod
    def _start(self, sequence: Sequence, row: Logits, cache: CacheManager) -> None:
        """Use the logits that follow the prompt."""

    @abstractmethod
    def _extend(self, sequence: Sequence, row: Logits, cache: CacheManager) -> None:
        """Use the logits that follow a sequence's last token."""
