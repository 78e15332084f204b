"""Jobs that search with beams."""

from relume.engine.cache.manager import CacheManager
from relume.engine.jobs.job import Job
from relume.engine.request import Request
from relume.engine.sequence import Sequence
from relume.sampling.answer import Answer
from relume.sampling.beams import BeamSearch
from relume.sampling.logits import Logits, log_softmax
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationFinishReason as Reason


class BeamJob(Job):
    """The beams' logits may come in different steps; the search moves on when it has them all."""

    def __init__(self, request: Request, root: Answer, sequence: Sequence, draft_limit: int) -> None:
        super().__init__(request, root, sequence, draft_limit)
        self._search = BeamSearch(root)
        self._log_probs: dict[Sequence, Logits] = {}
        self._outputs: list[GenerationOutput] = []

    def rewind(self) -> None:
        super().rewind()
        self._log_probs.clear()

    def take_outputs(self) -> dict[int, GenerationOutput]:
        outputs, self._outputs = self._outputs, []
        return dict(enumerate(outputs))

    def cut_short(self, reason: Reason) -> None:
        if self._started and self.sequences:
            self._outputs = self._search.conclude(reason)

    def _start(self, sequence: Sequence, row: Logits, cache: CacheManager) -> None:
        self._extend(sequence, row, cache)

    def _extend(self, sequence: Sequence, row: Logits, cache: CacheManager) -> None:
        self._log_probs[sequence] = log_softmax(row)
        if len(self._log_probs) < len(self.sequences):
            return
        parents = self.sequences
        rows = [self._log_probs.pop(parent) for parent in parents]
        children = self._search.advance(rows) if self.rules.budget else []
        self.stats.generated_tokens += len(parents) if self.rules.budget else 0
        self.sequences = [cache.fork(parents[parent]) for parent, _ in children]
        for child, (_, token) in zip(self.sequences, children, strict=True):
            child.tokens.append(token)
        for parent in parents:
            cache.release(parent, keep=not children)
        if not children:
            self._outputs = self._search.conclude(Reason.LENGTH)
