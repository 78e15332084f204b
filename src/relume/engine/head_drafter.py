"""Speculation with a draft head: a model's MTP block, or Gemma 4's assistant."""

import math
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from relume.backends.backend import Draw, Drawn
from relume.engine.acceptance import Acceptance
from relume.engine.draft_costs import HeadCosts
from relume.engine.drafters import PromptLookup, limit_for_model
from relume.engine.jobs.job import Job
from relume.engine.replay import Chunk
from relume.engine.runner import Runner
from relume.engine.scheduler import Scheduler, StepPlan, Work
from relume.sampling.logits import Logits, log_softmax
from relume.types.generation_config import GenerationConfig

_PROBING = 0.01  # the share of a sequence's time that goes to finding out whether drafts would pay again
_SUREST = 0.95  # no head does better for long


@dataclass(slots=True)
class _Request:
    acceptance: Acceptance
    # Its sequence's, when that last got logits. Under other tables, what the head reads may not be computed yet.
    tables: list[Any]


@dataclass(slots=True)
class _Round:
    """One sequence's guesses in a step."""

    work: Work
    acceptance: Acceptance
    is_probe: bool  # one guess that does not pay for itself, to see whether drafts would again
    guessed: list[int] = field(default_factory=list)


class HeadDrafter:
    """Drafts as deep as pays. With a `lookup`, each step of a sequence takes the more promising of the two.

    The model's own pass keeps the head's cache up to date, so drafting may pause and resume at any token.
    """

    def __init__(self, runner: Runner, has_own_keys: bool, costs: HeadCosts, lookup: PromptLookup | None) -> None:
        self._runner, self._has_own_keys, self._costs, self._lookup = runner, has_own_keys, costs, lookup
        self._requests: WeakKeyDictionary[Job, _Request] = WeakKeyDictionary()
        self._latest = Acceptance()  # which a new request starts from
        self._rounds: list[_Round] = []

    def limit(self, config: GenerationConfig) -> int:
        return limit_for_model(config, takes_ngrams=self._lookup is not None)

    def propose(self, plan: StepPlan, scheduler: Scheduler) -> None:
        self._rounds = []
        for work in plan.works:
            if work.job.draft_limit and (planned := self._plan(work, plan, scheduler)):
                self._rounds.append(planned)
        going = self._rounds
        while going:
            rows = self._runner.run([self._chunk(each) for each in going], [self._draw(each) for each in going])
            going = [each for row, each in zip(rows, going, strict=True) if self._guess(each, row)]
        for each in self._rounds:
            # The head's pass is now paid for, so a probe may be worth its row after all.
            if not each.is_probe or each.acceptance.depth(self._least_chance(each.work, plan, drafted=True), 1):
                each.work.add_drafts(each.guessed)

    def review(self, plan: StepPlan) -> None:
        for each in self._rounds:
            chosen = each.work.sequence.tokens[each.work.chunk.start + 1 :]
            if each.guessed and chosen:
                each.acceptance.learn(each.guessed, chosen, each.is_probe)
                self._latest = each.acceptance
        self._rounds = []
        for work in plan.works:
            if work.job.draft_limit and work.chunk.logit_rows:
                if work.job not in self._requests:
                    self._requests[work.job] = _Request(self._latest.copy(), [])
                self._requests[work.job].tables = work.sequence.tables

    def warm_up(self, most_tokens: int) -> None:
        self._runner.warm_up(most_tokens)

    def _plan(self, work: Work, plan: StepPlan, scheduler: Scheduler) -> _Round | None:
        request, job = self._requests.get(work.job), work.job
        is_decoding = job.stats.generated_tokens and len(work.chunk.tokens) == work.chunk.logit_rows == 1
        if not (request and request.tables is work.sequence.tables and is_decoding):
            return None
        acceptance, least_chance = request.acceptance, self._least_chance(work, plan)
        acceptance.steps_since_wrong += 1
        self._latest = acceptance
        depth = acceptance.depth(least_chance, job.draft_limit)
        to_beat = acceptance.chances[0] - self._costs.head_pass if depth else 0.0
        if self._lookup and self._lookup.draft(work, plan, scheduler, to_beat):
            return None
        loss = min(self._costs.head_pass, least_chance - acceptance.chances[0])  # to be expected of a probe
        probe_is_due = least_chance < _SUREST and loss < _PROBING * acceptance.steps_since_wrong
        if depth or probe_is_due:
            scheduler.make_draft_room(work, plan, depth or 1, evict=True)
        return _Round(work, acceptance, is_probe=not depth) if work.draft_room else None

    def _least_chance(self, work: Work, plan: StepPlan, drafted: bool = False) -> float:
        for_row = self._costs.least_chance(plan.tokens, work.chunk.start)
        return for_row if drafted else for_row + self._costs.head_pass

    def _chunk(self, current: _Round) -> Chunk:
        """The head leaves its hidden row in the slot that was taken for the draft, and finds it there for the next."""
        chunk, depth = current.work.chunk, len(current.guessed)
        *tables, hidden_rows = chunk.tables
        source = hidden_rows[chunk.start + 1 + depth if depth else min(hidden_rows)]
        start = chunk.start + depth * self._has_own_keys
        slots = {start: source, start + 1: hidden_rows[chunk.start + 2 + depth]}
        return Chunk(current.guessed[-1:] or chunk.tokens, start, [*tables, slots], 1, chunk.pictures)

    def _draw(self, current: _Round) -> Draw | None:
        job = current.work.job
        if not self._runner.can_draw or job.rules.config.assistant_confidence_threshold:
            return None
        return job.plain_draw(current.work.sequence, len(current.guessed))

    def _guess(self, current: _Round, row: Logits | Drawn) -> bool:
        """Add a guess, and tell whether to go on."""
        work, is_confident = current.work, True
        if isinstance(row, Drawn):
            token = row.token
        elif (found := work.job.guess(work.sequence, row, len(current.guessed))) is None:
            current.acceptance.give_up()
            return False
        else:
            token, threshold = found, work.job.rules.config.assistant_confidence_threshold
            is_confident = not threshold or log_softmax(row)[token] >= math.log(threshold)
        current.guessed.append(token)
        return is_confident and len(current.guessed) < work.draft_room
