"""Decides what each step computes.

A sequence knows some tokens and has computed fewer. A step spends one budget of tokens on that debt, oldest
request first. Chunked prompts, prefix hits and preemption all follow from this rule.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from relume.backends.ops import LONGEST_NGRAM
from relume.engine.cache.manager import CacheManager
from relume.engine.jobs.job import Job
from relume.engine.pictures import Tile
from relume.engine.replay import Chunk
from relume.engine.runner import STEP_TOKENS
from relume.engine.sequence import Sequence
from relume.types.scheduler_config import SchedulerConfig


@dataclass(slots=True)
class Work:
    job: Job
    sequence: Sequence
    chunk: Chunk
    draft_room: int = 0  # how many drafted tokens the budget and the sequence's blocks have room for
    drafted: int = 0  # how many of the chunk's last tokens are drafts
    accepted: int = 0

    def add_drafts(self, tokens: list[int]) -> None:
        self.chunk.tokens = [*self.chunk.tokens, *tokens]
        self.chunk.logit_rows += len(tokens)
        self.drafted += len(tokens)

    def accept(self, draft: int) -> bool:
        """If the draft is the token that has just been chosen, count that token as computed."""
        sequence = self.sequence
        going_on = bool(sequence.tables) and len(sequence.tokens) > sequence.computed
        if not (going_on and sequence.tokens[-1] == draft):
            return False
        sequence.computed += 1
        self.accepted += 1
        return True


@dataclass(slots=True)
class StepPlan:
    budget: int  # the tokens not yet spent
    tokens: int = 0  # in the works, without drafts
    works: list[Work] = field(default_factory=list)
    too_large: list[Job] = field(default_factory=list)  # these do not fit the cache even alone
    short_of_blocks: bool = False
    wanted: tuple[Job, Tile] | None = None  # the one tile that this step encodes, for the next


class Scheduler:
    def __init__(self, config: SchedulerConfig, cache: CacheManager) -> None:
        self.cache = cache
        self._split_fuse, self._max_running = config.dynamic_split_fuse, config.max_num_seqs
        # A larger step would be no faster, and would make cancels and Ctrl-C wait.
        self._budget = min(config.max_num_batched_tokens, STEP_TOKENS)
        # Both are in order of arrival, and all that run arrived before all that wait.
        self.running: list[Job] = []
        self.waiting: OrderedDict[Job, None] = OrderedDict()

    def add(self, job: Job) -> None:
        if job not in self.running:
            self.waiting[job] = None

    def remove(self, job: Job) -> None:
        self.waiting.pop(job, None)
        if job in self.running:
            self.running.remove(job)
            job.release(self.cache)

    def clear(self) -> None:
        """Forget all jobs and all that the blocks hold."""
        self.running, self.waiting = [], OrderedDict()
        self.cache.clear()

    def plan(self) -> StepPlan:
        """The sequences in the plan already count its tokens as computed, so it must be run."""
        plan = StepPlan(self._budget)
        self.cache.begin_step(sequence for job in self.running for sequence in job.sequences)
        if self._split_fuse:
            self._serve_running(plan)
            self._admit(plan)
        else:
            if self.running and _in_prompt(self.running[-1]):
                self._serve(self.running[-1], plan)
            if not plan.works:
                self._admit(plan)
            if not plan.works:
                self._serve_running(plan)
        if self.running and not (plan.works or plan.wanted):
            plan.too_large.append(self.running[0])  # it has preempted all the others, to no avail
        return plan

    def make_draft_room(self, work: Work, plan: StepPlan, wanted: int, evict: bool) -> None:
        """Drafts get only what the plan has left of the budget and the blocks; with `evict`, the prefix cache's too."""
        rules, sequence = work.job.rules, work.sequence
        known = len(sequence.tokens)
        room = min(wanted, plan.budget, len(rules.prompt) + rules.budget - known - 1)
        if room > 0 and sequence.computed == known:
            work.draft_room = self.cache.extend(sequence, known + room, evict) - known
            plan.budget -= work.draft_room

    def _serve_running(self, plan: StepPlan) -> None:
        for job in self.running:  # preemption shortens the list, but only behind `job`
            self._serve(job, plan)

    def _serve(self, job: Job, plan: StepPlan) -> None:
        for sequence in job.sequences:
            if plan.budget and sequence.computed < len(sequence.tokens) and self._make_room(job, sequence, plan):
                start, (end, tile) = sequence.computed, _chunk_end(sequence, plan.budget)
                if tile and not plan.wanted:
                    plan.wanted = job, tile
                if end == start:
                    continue
                logit_rows = max(0, end - max(start, job.first_logits(sequence)))
                tokens, before = sequence.tokens[start:end], sequence.tokens[max(0, start - LONGEST_NGRAM) : start]
                chunk = Chunk(tokens, start, sequence.tables, logit_rows, sequence.pictures, before)
                plan.works.append(Work(job, sequence, chunk))
                plan.tokens += end - start
                plan.budget -= min(end - start, plan.budget)  # a tile that cannot be split may overrun it
                self.cache.promise(sequence, end)

    def _make_room(self, job: Job, sequence: Sequence, plan: StepPlan) -> bool:
        """Preempt only newer requests, so that the oldest always makes progress."""
        while not self._place(job, sequence, plan):
            plan.short_of_blocks = True
            if self.running[-1] is job:
                return False
            victim = self.running.pop()
            victim.release(self.cache)
            victim.rewind()
            victim.stats.preemptions += 1
            self.waiting[victim] = None
            self.waiting.move_to_end(victim, last=False)
        return True

    def _place(self, job: Job, sequence: Sequence, plan: StepPlan) -> bool:
        """Get blocks for the sequence's next chunk, from the prefix cache where possible."""
        if new := not sequence.tables:
            self.cache.match(sequence, job.first_logits(sequence))
        if self.cache.reserve(sequence, _chunk_end(sequence, plan.budget)[0]):
            return True
        if new:
            self.cache.release(sequence, keep=False)
        return False

    def _admit(self, plan: StepPlan) -> None:
        while self.waiting and plan.budget and not plan.short_of_blocks:
            job = next(iter(self.waiting))
            sequence = job.sequences[0]
            possible = self.cache.could_hold(len(sequence.tokens))
            if possible and not (self._split_fuse or self._fits_whole(job, sequence, plan)):
                return
            if not (possible and self._place(job, sequence, plan)):
                if possible and self.running:
                    return  # until others have ended
                del self.waiting[job]
                plan.too_large.append(job)
                continue
            if not job.stats.computed_tokens:
                job.stats.cached_tokens = sequence.computed
            del self.waiting[job]
            self.running.append(job)
            self._serve(job, plan)

    def _fits_whole(self, job: Job, sequence: Sequence, plan: StepPlan) -> bool:
        """Without split-fuse, only a prompt that is alone in its step is cut into chunks."""
        if len(self.running) >= self._max_running:
            return False
        if not plan.works or len(sequence.tokens) <= plan.budget:
            return True
        self.cache.match(sequence, job.first_logits(sequence))
        debt = len(sequence.tokens) - sequence.computed
        self.cache.release(sequence, keep=False)
        return debt <= plan.budget


def _chunk_end(sequence: Sequence, budget: int) -> tuple[int, Tile | None]:
    """Where the next chunk ends, and the tile that it waits for there."""
    end = min(len(sequence.tokens), sequence.computed + budget)
    return sequence.pictures.reach(sequence.computed, end) if sequence.pictures else (end, None)


def _in_prompt(job: Job) -> bool:
    return any(sequence.computed < max(len(job.rules.prompt), len(sequence.tokens) - 1) for sequence in job.sequences)
