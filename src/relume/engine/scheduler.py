"""Decides what each step computes.

A strand knows some tokens and has computed fewer. A step spends one budget of tokens on that debt, oldest
request first. Chunked prompts, prefix hits and preemption all follow from this rule.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from relume.engine.block_pool import BlockPool, Strand
from relume.engine.jobs import Job
from relume.engine.pictures import Tile
from relume.engine.runner import STEP_TOKENS, Chunk
from relume.types.scheduler_config import SchedulerConfig


@dataclass(slots=True)
class Work:
    job: Job
    strand: Strand
    chunk: Chunk
    draft_room: int = 0  # how many drafted tokens the budget and the strand's blocks have room for
    drafted: int = 0  # how many of the chunk's last tokens are drafts
    accepted: int = 0

    def add_drafts(self, tokens: list[int]) -> None:
        self.chunk.tokens = [*self.chunk.tokens, *tokens]
        self.chunk.logit_rows += len(tokens)
        self.drafted += len(tokens)


@dataclass(slots=True)
class Plan:
    budget: int  # the tokens not yet spent
    works: list[Work] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # of blocks, to make first
    too_large: list[Job] = field(default_factory=list)  # these do not fit the pool even alone
    short_of_blocks: bool = False
    wanted: tuple[Job, Tile] | None = None  # the one tile that this step encodes, for the next


class Scheduler:
    def __init__(self, config: SchedulerConfig, pool: BlockPool) -> None:
        self.pool = pool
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
            job.release(self.pool)

    def clear(self) -> None:
        """Forget all jobs and all that the blocks hold."""
        self.running, self.waiting = [], OrderedDict()
        self.pool = self.pool.emptied()

    def plan(self) -> Plan:
        """The strands in the plan already count its tokens as computed, so it must be run."""
        plan = Plan(self._budget)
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
        for work in plan.works:
            if work.job.draft_limit:
                self._make_draft_room(work, plan)
        plan.copies = self.pool.take_copies()
        return plan

    def _serve_running(self, plan: Plan) -> None:
        for job in self.running:  # preemption shortens the list, but only behind `job`
            self._serve(job, plan)

    def _serve(self, job: Job, plan: Plan) -> None:
        for strand in job.strands:
            if plan.budget and strand.computed < len(strand.tokens) and self._make_room(job, strand, plan):
                start = strand.computed
                end = min(len(strand.tokens), start + plan.budget)
                if strand.pictures:
                    end, tile = strand.pictures.reach(start, end)
                    if tile and not plan.wanted:
                        plan.wanted = job, tile
                    if end == start:
                        continue
                logit_rows = max(0, end - max(start, job.first_logits(strand)))
                chunk = Chunk(strand.tokens[start:end], start, strand.blocks, logit_rows, strand.pictures)
                plan.works.append(Work(job, strand, chunk))
                plan.budget -= min(end - start, plan.budget)  # a tile that cannot be split may overrun it
                self.pool.promise(strand, end)

    def _make_room(self, job: Job, strand: Strand, plan: Plan) -> bool:
        """Preempt only newer requests, so that the oldest always makes progress."""
        while not self._place(job, strand):
            plan.short_of_blocks = True
            if self.running[-1] is job:
                return False
            victim = self.running.pop()
            victim.release(self.pool)
            victim.rewind()
            victim.stats.preemptions += 1
            self.waiting[victim] = None
            self.waiting.move_to_end(victim, last=False)
        return True

    def _place(self, job: Job, strand: Strand) -> bool:
        """Get blocks for all of the strand's known tokens, from the prefix cache where possible."""
        if strand.blocks:
            return self.pool.reserve(strand, len(strand.tokens))
        self.pool.match(strand, job.first_logits(strand))
        if self.pool.reserve(strand, len(strand.tokens)):
            return True
        self.pool.release(strand, keep=False)
        return False

    def _admit(self, plan: Plan) -> None:
        while self.waiting and plan.budget and not plan.short_of_blocks:
            job = next(iter(self.waiting))
            strand = job.strands[0]
            if self.pool.blocks_for(len(strand.tokens)) > self.pool.capacity:
                del self.waiting[job]
                plan.too_large.append(job)
                continue
            if not (self._split_fuse or self._fits_whole(job, strand, plan)) or not self._place(job, strand):
                return
            if not job.stats.computed_tokens:
                job.stats.cached_tokens = strand.computed
            del self.waiting[job]
            self.running.append(job)
            self._serve(job, plan)

    def _fits_whole(self, job: Job, strand: Strand, plan: Plan) -> bool:
        """Without split-fuse, only a prompt that is alone in its step is cut into chunks."""
        if len(self.running) >= self._max_running:
            return False
        if not plan.works or len(strand.tokens) <= plan.budget:
            return True
        self.pool.match(strand, job.first_logits(strand))
        debt = len(strand.tokens) - strand.computed
        self.pool.release(strand, keep=False)
        return debt <= plan.budget

    def _make_draft_room(self, work: Work, plan: Plan) -> None:
        """Drafts get only what is left over of the budget and the blocks."""
        job, strand = work.job, work.strand
        known = len(strand.tokens)
        room = min(job.draft_limit, plan.budget, len(job.rules.prompt) + job.rules.budget - known - 1)
        if room > 0 and strand.computed == known:
            work.draft_room = self.pool.extend(strand, known + room) - known
            plan.budget -= work.draft_room


def _in_prompt(job: Job) -> bool:
    return any(strand.computed < max(len(job.rules.prompt), len(strand.tokens) - 1) for strand in job.strands)
