"""Speculation: guesses at the next tokens, which the model checks in the same pass as its own."""

import math
from typing import Protocol
from weakref import WeakKeyDictionary

from relume.engine.draft_costs import DraftCosts
from relume.engine.jobs.job import Job
from relume.engine.repeats import Repeats
from relume.engine.replay import Chunk
from relume.engine.runner import Runner
from relume.engine.scheduler import Scheduler, StepPlan, Work
from relume.sampling.logits import Logits, log_softmax
from relume.types.errors import ConfigError
from relume.types.generation_config import GenerationConfig

DEFAULT_DRAFTS = 5
DEFAULT_NGRAM = 3
_MOST_CONFIDENT_DRAFTS = 16  # the limit under assistant_confidence_threshold


class Drafter(Protocol):
    def limit(self, config: GenerationConfig) -> int:
        """The most tokens to draft in one step, for a request with one sequence."""

    def propose(self, plan: StepPlan, scheduler: Scheduler) -> None:
        """Add drafts to the works, as far as the scheduler makes room for them."""

    def review(self, plan: StepPlan) -> None:
        """Called when the plan has run."""

    def warm_up(self, most_tokens: int) -> None:
        """As `Runner.warm_up`."""


def limit_for_model(config: GenerationConfig, takes_ngrams: bool = False) -> int:
    """`Drafter.limit`, for drafts that come from logits."""
    if config.max_ngram_size and not takes_ngrams:
        raise ConfigError("max_ngram_size is for prompt_lookup, not for a draft model; leave it at 0")
    if config.assistant_confidence_threshold:
        return _MOST_CONFIDENT_DRAFTS
    return config.num_assistant_tokens or DEFAULT_DRAFTS


class PromptLookup:
    """Guesses that what followed the last few tokens before will follow them again.

    A guess goes to the model only as far as it is likely to pay, and takes no blocks before that. So text that repeats
    nothing costs only the looking, and a full batch not even that.
    """

    def __init__(self, costs: DraftCosts) -> None:
        self._costs = costs
        self._repeats: WeakKeyDictionary[Job, Repeats] = WeakKeyDictionary()

    def limit(self, config: GenerationConfig) -> int:
        if config.assistant_confidence_threshold:
            raise ConfigError("assistant_confidence_threshold needs a draft model; set num_assistant_tokens instead")
        return config.num_assistant_tokens or DEFAULT_DRAFTS

    def propose(self, plan: StepPlan, scheduler: Scheduler) -> None:
        if plan.tokens < self._costs.full_step:
            for work in plan.works:
                self.draft(work, plan, scheduler)

    def draft(self, work: Work, plan: StepPlan, scheduler: Scheduler, to_beat: float = 0.0) -> bool:
        """Returns whether it added any. The first must be right with a chance of `to_beat` or more."""
        # The first token does not wait for the prompt to be indexed.
        looks = plan.tokens < self._costs.full_step and work.job.draft_limit and work.job.stats.generated_tokens
        if looks and (guess := self._guess(work, plan, to_beat)):
            scheduler.make_draft_room(work, plan, len(guess), evict=False)
            work.add_drafts(guess[: work.draft_room])
        return work.drafted > 0

    def review(self, plan: StepPlan) -> None:
        pass

    def warm_up(self, most_tokens: int) -> None:
        pass

    def _guess(self, work: Work, plan: StepPlan, to_beat: float) -> list[int]:
        job, tokens = work.job, work.sequence.tokens
        if (repeats := self._repeats.get(job)) is None:
            repeats = self._repeats[job] = Repeats(job.rules.config.max_ngram_size or DEFAULT_NGRAM)
        repeats.read(tokens)
        if repeats.best_chance() < max(self._costs.least_ever, to_beat):
            return []
        most = min(job.draft_limit, plan.budget)
        return repeats.guess(tokens, most, self._costs.least_chance(plan.tokens, len(tokens)))


class ModelDrafter:
    """A smaller model, which computes every chunk too. Its cache groups are the last of a sequence's.

    Whatever the scheduler does with a sequence thus holds for both models.
    """

    def __init__(self, runner: Runner, vocab_size: int, context_length: int) -> None:
        self._runner, self._context_length = runner, context_length
        self._vocab_size = vocab_size  # the ids that both models have

    def limit(self, config: GenerationConfig) -> int:
        return limit_for_model(config)

    def propose(self, plan: StepPlan, scheduler: Scheduler) -> None:
        for work in plan.works:
            scheduler.make_draft_room(work, plan, work.job.draft_limit, evict=True)
        works = [work for work in plan.works if work.chunk.start < self._context_length]
        chunks = [self._tail(work, len(work.chunk.tokens), self._wants_more(work)) for work in works]
        while chunks:
            asking = [work for work, chunk in zip(works, chunks, strict=True) if chunk.logit_rows]
            rows = self._runner.run(chunks)
            works = [work for row, work in zip(rows, asking, strict=True) if self._draft(work, row)]
            chunks = [self._tail(work, 1, True) for work in works]

    def review(self, plan: StepPlan) -> None:
        """The last draft was never an input, so its keys and values are missing if it was accepted."""
        chunks = [self._tail(work, 1, False) for work in plan.works if work.drafted and work.accepted == work.drafted]
        for _ in self._runner.run(chunks):
            pass

    def warm_up(self, most_tokens: int) -> None:
        self._runner.warm_up(most_tokens)

    def _draft(self, work: Work, row: Logits) -> bool:
        """Add a draft, and tell whether to go on."""
        row = row[: self._vocab_size]
        token = int(row.argmax())
        if not math.isfinite(row[token]):
            return False
        work.add_drafts([token])
        threshold = work.job.rules.config.assistant_confidence_threshold
        return self._wants_more(work) and not (threshold and log_softmax(row)[token] < math.log(threshold))

    def _wants_more(self, work: Work) -> bool:
        return work.drafted < work.draft_room and work.chunk.start + len(work.chunk.tokens) < self._context_length

    def _tail(self, work: Work, count: int, wants_logits: bool) -> Chunk:
        """The work's last tokens, as far as the draft model can take them."""
        start = work.chunk.start + len(work.chunk.tokens) - count
        known = [token if token < self._vocab_size else 0 for token in (*work.chunk.before, *work.chunk.tokens)]
        tokens, tables = known[-count:][: self._context_length - start], work.chunk.tables[-len(self._runner.groups) :]
        return Chunk(tokens, start, tables, int(wants_logits), before=known[:-count])
