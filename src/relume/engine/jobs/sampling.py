"""Jobs that choose one token at a time."""

from relume.backends.backend import Draw, Drawn
from relume.engine.cache.manager import CacheManager
from relume.engine.jobs.job import Job
from relume.engine.request import Request
from relume.engine.sequence import Sequence
from relume.sampling.answer import Answer
from relume.sampling.logits import Logits
from relume.sampling.sampler import Sampler
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationFinishReason as Reason


class SamplingJob(Job):
    """Greedy decoding, or samples that fork at the first token and then go at their own pace."""

    def __init__(self, request: Request, root: Answer, sequence: Sequence, draft_limit: int) -> None:
        super().__init__(request, root, sequence, draft_limit)
        self._samplers: dict[Sequence, Sampler] = {}
        self._changed: dict[int, Answer] = {}

    def take_outputs(self) -> dict[int, GenerationOutput]:
        changed, self._changed = self._changed, {}
        return {index: output for index, answer in changed.items() if (output := answer.take())}

    def cut_short(self, reason: Reason) -> None:
        for sequence in list(self._samplers):
            self._finish(sequence, reason)

    def plain_draw(self, sequence: Sequence, ahead: int) -> Draw | None:
        if self._started:
            return self._samplers[sequence].plain_draw(ahead)
        config = self.rules.config
        return None if config.echo or config.num_return_sequences > 1 else Sampler(self._root, 0).plain_draw(ahead)

    def guess(self, sequence: Sequence, row: Logits, ahead: int) -> int | None:
        return self._samplers[sequence].guess(row, ahead)

    def read_drawn(self, sequence: Sequence, drawn: Drawn, cache: CacheManager) -> None:
        if not self._started:
            self._started, self._samplers[sequence] = True, Sampler(self._root, 0)
        self._extend(sequence, drawn, cache)

    def _start(self, sequence: Sequence, row: Logits, cache: CacheManager) -> None:
        sequences = [sequence, *(cache.fork(sequence) for _ in range(self.rules.config.num_return_sequences - 1))]
        self.sequences = sequences[:]
        for index, fork in enumerate(sequences):
            self._samplers[fork] = Sampler(self._root.copy() if index else self._root, index)
        for fork in sequences:
            self._extend(fork, row.copy(), cache)

    def _extend(self, sequence: Sequence, row: Logits | Drawn, cache: CacheManager) -> None:
        sampler = self._samplers[sequence]
        if self.rules.budget:
            sequence.tokens.append(sampler.choose(row))
            self.stats.generated_tokens += 1
            self._changed[sampler.index] = sampler.answer
        if sampler.answer.finish_reason or not self.rules.budget:
            self._finish(sequence, sampler.answer.finish_reason or Reason.LENGTH)
            self.sequences.remove(sequence)
            cache.release(sequence)

    def _finish(self, sequence: Sequence, reason: Reason) -> None:
        sampler = self._samplers.pop(sequence)
        sampler.answer.finish(reason)
        self._changed[sampler.index] = sampler.answer
        self.stats.detokenization += sampler.answer.decode_seconds
