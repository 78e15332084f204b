"""A request as the engine sees it: strands to compute, and what to make of their logits."""

from abc import ABC, abstractmethod

from relume.backends.backend import Draw, Drawn
from relume.engine.block_pool import BlockPool, Strand
from relume.engine.request import Request
from relume.sampling.answer import Answer
from relume.sampling.beams import BeamSearch
from relume.sampling.logits import Row, likeliest, log_softmax
from relume.sampling.sampler import Sampler
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationFinishReason as Reason

_FIRST_ECHOED_LOG_PROB = 1.0  # nothing predicts the first token; this is no log-probability, and says so


class Job(ABC):
    """It has finished when it has no strands left."""

    def __init__(self, request: Request, root: Answer, strand: Strand, draft_limit: int) -> None:
        self.request, self.stats, self.rules = request, request.stats, root.rules
        self.strands = [strand]
        self.pictures = strand.pictures
        self.draft_limit = draft_limit
        self._root = root
        self._unscored = len(strand.tokens) - 1 if root.rules.config.echo else 0
        self._prompt_log_probs = [_FIRST_ECHOED_LOG_PROB]
        self._prompt_alternatives: list[dict[int, float]] = [{}] if root.rules.config.logprobs else []
        self._started = False

    def first_logits(self, strand: Strand) -> int:
        """The first position whose logits are still needed, which no cache can supply."""
        return len(strand.tokens) - 1 - self._unscored

    def read(self, strand: Strand, row: Row, pool: BlockPool) -> None:
        """Use the logits at `first_logits(strand)`."""
        config = self.rules.config
        if self._unscored:
            log_probs = log_softmax(row)
            self._prompt_log_probs.append(float(log_probs[strand.tokens[-self._unscored]]))
            if config.logprobs:
                self._prompt_alternatives.append(likeliest(log_probs, config.logprobs))
            self._unscored -= 1
        elif self._started:
            self._extend(strand, row, pool)
        else:
            self._started = True
            if config.echo:
                self._root.echo(self._prompt_log_probs, self._prompt_alternatives)
            self._start(strand, row, pool)

    def plain_draw(self, strand: Strand, ahead: int) -> Draw | None:
        """How a device may choose from the logits `ahead` rows after the next. None if the row itself is needed."""
        return None

    def read_drawn(self, strand: Strand, drawn: Drawn, pool: BlockPool) -> None:
        """In place of `read`, use the token that `plain_draw` led to."""
        raise NotImplementedError

    def release(self, pool: BlockPool) -> None:
        for strand in self.strands:
            pool.release(strand)

    def rewind(self) -> None:
        """Prepare to compute all strands again."""
        for strand in self.strands:
            strand.forget_blocks()

    @abstractmethod
    def take_outputs(self) -> dict[int, GenerationOutput]:
        """What is new since the last call."""

    @abstractmethod
    def cut_short(self, reason: Reason) -> None:
        """End the sequences that are under way, so that `take_outputs` gives all there is."""

    @abstractmethod
    def _start(self, strand: Strand, row: Row, pool: BlockPool) -> None:
        """Use the logits that follow the prompt."""

    @abstractmethod
    def _extend(self, strand: Strand, row: Row, pool: BlockPool) -> None:
        """Use the logits that follow a strand's last token."""


class SamplingJob(Job):
    """Greedy decoding, or samples that fork at the first token and then go at their own pace."""

    def __init__(self, request: Request, root: Answer, strand: Strand, draft_limit: int) -> None:
        super().__init__(request, root, strand, draft_limit)
        self._samplers: dict[Strand, Sampler] = {}
        self._changed: dict[int, Answer] = {}

    def take_outputs(self) -> dict[int, GenerationOutput]:
        changed, self._changed = self._changed, {}
        return {index: output for index, answer in changed.items() if (output := answer.take())}

    def cut_short(self, reason: Reason) -> None:
        for strand in list(self._samplers):
            self._finish(strand, reason)

    def plain_draw(self, strand: Strand, ahead: int) -> Draw | None:
        if self._started:
            return self._samplers[strand].plain_draw(ahead)
        config = self.rules.config
        return None if config.echo or config.num_return_sequences > 1 else Sampler(self._root, 0).plain_draw(ahead)

    def read_drawn(self, strand: Strand, drawn: Drawn, pool: BlockPool) -> None:
        if not self._started:
            self._started, self._samplers[strand] = True, Sampler(self._root, 0)
        self._extend(strand, drawn, pool)

    def _start(self, strand: Strand, row: Row, pool: BlockPool) -> None:
        strands = [strand, *(pool.fork(strand) for _ in range(self.rules.config.num_return_sequences - 1))]
        self.strands = strands[:]
        for index, fork in enumerate(strands):
            self._samplers[fork] = Sampler(self._root.copy() if index else self._root, index)
        for fork in strands:
            self._extend(fork, row.copy(), pool)

    def _extend(self, strand: Strand, row: Row | Drawn, pool: BlockPool) -> None:
        sampler = self._samplers[strand]
        if self.rules.budget:
            strand.tokens.append(sampler.choose(row))
            self.stats.generated_tokens += 1
            self._changed[sampler.index] = sampler.answer
        if sampler.answer.finish_reason or not self.rules.budget:
            self._finish(strand, sampler.answer.finish_reason or Reason.LENGTH)
            self.strands.remove(strand)
            pool.release(strand)

    def _finish(self, strand: Strand, reason: Reason) -> None:
        sampler = self._samplers.pop(strand)
        sampler.answer.finish(reason)
        self._changed[sampler.index] = sampler.answer
        self.stats.detokenization += sampler.answer.decode_seconds


class BeamJob(Job):
    """The beams' logits may come in different steps; the search moves on when it has them all."""

    def __init__(self, request: Request, root: Answer, strand: Strand, draft_limit: int) -> None:
        super().__init__(request, root, strand, draft_limit)
        self._search = BeamSearch(root)
        self._log_probs: dict[Strand, Row] = {}
        self._outputs: list[GenerationOutput] = []

    def rewind(self) -> None:
        super().rewind()
        self._log_probs.clear()

    def take_outputs(self) -> dict[int, GenerationOutput]:
        outputs, self._outputs = self._outputs, []
        return dict(enumerate(outputs))

    def cut_short(self, reason: Reason) -> None:
        if self._started and self.strands:
            self._outputs = self._search.conclude(reason)

    def _start(self, strand: Strand, row: Row, pool: BlockPool) -> None:
        self._extend(strand, row, pool)

    def _extend(self, strand: Strand, row: Row, pool: BlockPool) -> None:
        self._log_probs[strand] = log_softmax(row)
        if len(self._log_probs) < len(self.strands):
            return
        parents = self.strands
        rows = [self._log_probs.pop(parent) for parent in parents]
        children = self._search.advance(rows) if self.rules.budget else []
        self.stats.generated_tokens += len(parents) if self.rules.budget else 0
        self.strands = [pool.fork(parents[parent]) for parent, _ in children]
        for child, (_, token) in zip(self.strands, children, strict=True):
            child.tokens.append(token)
        for parent in parents:
            pool.release(parent, keep=not children)
        if not children:
            self._outputs = self._search.conclude(Reason.LENGTH)
