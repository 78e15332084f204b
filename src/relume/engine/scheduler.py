"""Decides what each step computes.

A sequence knows some tokens and has computed fewer. A step spends one budget of tokens on that debt. Callers share
it, and each spends on its oldest request first. Chunked prompts, prefix hits and preemption all follow from this rule.
"""

from collections import Counter
from dataclasses import dataclass, field

from relume.backends.ops import LONGEST_NGRAM
from relume.engine.cache.manager import CacheManager
from relume.engine.callers import Caller, Callers, share_evenly
from relume.engine.jobs.job import Job
from relume.engine.mask_pace import MaskPace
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
    wanted: dict[Caller, tuple[Job, Tile]] = field(default_factory=dict)  # tiles to encode before their jobs go on
    shares: dict[Caller, int] = field(default_factory=dict)  # of the budget; if empty, first come, first served
    overrun: bool = False  # by a tile that cannot be split; the shares then hold only for decoding

    def room(self, caller: Caller, sequence: Sequence) -> int:
        if not self.shares:
            return self.budget
        return 0 if self.overrun and sequence.debt > 1 else self.shares.get(caller, 0)

    def spend(self, caller: Caller, tokens: int) -> None:
        self.tokens += tokens
        self.budget -= min(tokens, self.budget)
        if self.shares:
            self.overrun |= tokens > self.shares[caller]
            self.shares[caller] -= min(tokens, self.shares[caller])


class Scheduler:
    def __init__(self, config: SchedulerConfig, cache: CacheManager) -> None:
        self.cache = cache
        self._split_fuse, self._max_running = config.dynamic_split_fuse, config.max_num_seqs
        # A larger step would be no faster, and would make cancels and Ctrl-C wait.
        self._budget = min(config.max_num_batched_tokens, STEP_TOKENS)
        self._forget_jobs()

    def _forget_jobs(self) -> None:
        self.running: list[Job] = []  # in order of admission
        self._jobs: set[Job] = set()
        self._callers = Callers(self._debt_after_hit)
        self._pace = MaskPace()
        self._starved: Job | None = None  # it waits for blocks, and until it has them no other job is admitted

    def __contains__(self, job: Job) -> bool:
        return job in self._jobs

    def add(self, job: Job) -> None:
        self._jobs.add(job)
        self._callers.add(job)

    def remove(self, job: Job) -> None:
        if job in self._jobs:
            self._jobs.remove(job)
            self._callers.remove(job)
        if job is self._starved:
            self._starved = None
        if job in self.running:
            self.running.remove(job)
            job.release(self.cache)

    def clear(self) -> None:
        """Forget all jobs and all that the blocks hold."""
        self._forget_jobs()
        self.cache.clear()

    def plan(self) -> StepPlan:
        """The sequences in the plan already count its tokens as computed, so it must be run."""
        plan = StepPlan(self._budget)
        self.cache.begin_step(sequence for job in self.running for sequence in job.sequences)
        if self._split_fuse:
            self._serve_in_shares(plan)
            self._admit_in_order(plan)  # with what the shares have left
        else:
            self._serve_prompts_first(plan)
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

    def _serve_prompts_first(self, plan: StepPlan) -> None:
        if self.running and _in_prompt(self.running[-1]):
            self._serve(self.running[-1], plan)
        if not plan.works:
            self._admit_in_order(plan)
        if not plan.works:
            self._serve_running(plan)

    def _serve_in_shares(self, plan: StepPlan) -> None:
        demands, prompt_debts = self._needs_of_running()
        admitting: list[Caller] = []
        if not self._starved:
            prompt_debts.update(self._callers.waiting_debts())
            self._callers.start_some(prompt_debts, self._budget, self._may_overtake)
            demands.update(waiting := self._callers.waiting_debts())
            admitting = sorted(waiting, key=waiting.__getitem__)  # shortest first
        held_back = self._pace.most_tokens(self._next_masks())
        for caller, most in held_back.items():
            demands[caller] = min(demands[caller], most)
        plan.shares = share_evenly(self._budget, demands)
        self._serve_running(plan)
        for caller in admitting:
            while caller.waiting and self._admit(caller.next_job, plan):
                pass
        plan.shares = {}
        if held_back and not (plan.works or plan.wanted):  # the others wait for blocks
            self._serve_running(plan)

    def _next_masks(self) -> dict[Caller, list[float]]:
        masks: dict[Caller, list[float]] = {}
        for job in self.running:
            masks.setdefault(self._callers.of(job), []).extend([job.mask_seconds] * len(job.sequences))
        return masks

    def _needs_of_running(self) -> tuple[Counter[Caller], Counter[Caller]]:
        """For each caller, the tokens that it could use in this step, and all that its prompts have yet to compute."""
        demands, prompt_debts = Counter[Caller](), Counter[Caller]()
        for job in self.running:
            caller = self._callers.of(job)
            for sequence in job.sequences:
                if sequence.debt > 1:
                    end, _ = _chunk_end(sequence, self._budget)
                    demands[caller] += max(1, end - sequence.computed)
                    prompt_debts[caller] += sequence.debt
                else:
                    demands[caller] += sequence.debt
        return demands, prompt_debts

    def _serve_running(self, plan: StepPlan) -> None:
        for job in self.running:  # preemption shortens the list, but only behind `job`
            self._serve(job, plan)

    def _serve(self, job: Job, plan: StepPlan) -> None:
        caller = self._callers.of(job)
        for sequence in job.sequences:
            if sequence.debt and (room := plan.room(caller, sequence)) and self._make_room(job, sequence, room, plan):
                start, (end, tile) = sequence.computed, _chunk_end(sequence, room)
                if tile:
                    plan.wanted.setdefault(caller, (job, tile))
                if end == start:
                    continue
                logit_rows = max(0, end - max(start, job.first_logits(sequence)))
                tokens, before = sequence.tokens[start:end], sequence.tokens[max(0, start - LONGEST_NGRAM) : start]
                chunk = Chunk(tokens, start, sequence.tables, logit_rows, sequence.pictures, before, sequence.blend)
                plan.works.append(Work(job, sequence, chunk))
                plan.spend(caller, end - start)
                self.cache.promise(sequence, end)

    def _make_room(self, job: Job, sequence: Sequence, room: int, plan: StepPlan) -> bool:
        """Preempt only requests that were admitted later, so that the first always makes progress."""
        while not self._place(job, sequence, room):
            plan.short_of_blocks = True
            if self.running[-1] is job:
                return False
            victim = self.running.pop()
            victim.release(self.cache)
            victim.rewind()
            victim.stats.preemptions += 1
            self._callers.put_back(victim)
        return True

    def _place(self, job: Job, sequence: Sequence, room: int) -> bool:
        """Get blocks for the sequence's next chunk, from the prefix cache where possible."""
        if new := not sequence.tables:
            self.cache.match(sequence, job.first_logits(sequence))
        if self.cache.reserve(sequence, _chunk_end(sequence, room)[0]):
            return True
        if new:
            self.cache.release(sequence, keep=False)
        return False

    def _admit_in_order(self, plan: StepPlan) -> None:
        if self._starved and not self._admit(self._starved, plan):
            return
        jobs = self._callers.in_order()
        while plan.budget and not plan.short_of_blocks and (job := next(jobs, None)) and self._admit(job, plan):
            pass

    def _admit(self, job: Job, plan: StepPlan) -> bool:
        """Whether the job has stopped waiting."""
        sequence = job.sequences[0]
        room = plan.room(self._callers.of(job), sequence)
        if not room or plan.short_of_blocks or self._starved not in (None, job):
            return False
        possible = self.cache.could_hold(len(sequence.tokens))
        if possible and not (self._split_fuse or self._fits_whole(job, plan)):
            return False
        placed = possible and self._place(job, sequence, room)
        if possible and not placed and self.running:  # it waits until others have ended
            # While it must wait for an older job anyway, short ones may use the blocks that are too few for it.
            if all(job.stats.arrived < other.stats.arrived for other in self.running):
                self._starved = job
            return False
        self._starved = None
        self._callers.stop_waiting(job)
        if not placed:
            plan.too_large.append(job)
            return True
        if not job.stats.computed_tokens:
            job.stats.cached_tokens = sequence.computed
        self.running.append(job)
        self._serve(job, plan)
        return True

    def _fits_whole(self, job: Job, plan: StepPlan) -> bool:
        """Without split-fuse, only a prompt that is alone in its step is cut into chunks."""
        return len(self.running) < self._max_running and (not plan.works or self._debt_after_hit(job) <= plan.budget)

    def _debt_after_hit(self, job: Job) -> int:
        sequence = job.sequences[0]
        return len(sequence.tokens) - self.cache.hit_length(sequence, job.first_logits(sequence))

    def _may_overtake(self, job: Job) -> bool:
        """Not if a prompt under way is about to compute its next step's worth of tokens for it."""
        sequence = job.sequences[0]
        end = len(sequence.tokens) - self._debt_after_hit(job) + self._budget
        if not sequence.digests or end > len(sequence.tokens):
            return True
        under_way = [*self.running, *(caller.next_job for caller in self._callers.waiting_debts())]
        return not any(
            other.computed < end
            and other.digests[:1] == sequence.digests[:1]
            and other.tokens[:end] == sequence.tokens[:end]
            for other in (each.sequences[0] for each in under_way)
        )


def _chunk_end(sequence: Sequence, budget: int) -> tuple[int, Tile | None]:
    """Where the next chunk ends, and the tile that it waits for there."""
    end = min(len(sequence.tokens), sequence.computed + budget)
    return sequence.pictures.reach(sequence.computed, end) if sequence.pictures else (end, None)


def _in_prompt(job: Job) -> bool:
    return any(sequence.computed < max(len(job.rules.prompt), len(sequence.tokens) - 1) for sequence in job.sequences)
