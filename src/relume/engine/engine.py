"""The step loop: plan, run, sample, publish."""

import logging
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from relume.backends.backend import Draw, Drawn
from relume.engine.assembly import assemble, host_bytes
from relume.engine.cache.disk.options import PromptCacheOptions
from relume.engine.draft_costs import DraftCosts, HeadCosts
from relume.engine.drafters import Drafter, ModelDrafter, PromptLookup
from relume.engine.graph_cache import GraphCache
from relume.engine.guards import TurnLock, fork_watchers, interrupts_held
from relume.engine.head_drafter import HeadDrafter
from relume.engine.intake import Intake
from relume.engine.jobs.job import Job
from relume.engine.pictures import Tile
from relume.engine.request import Request, StepRecord
from relume.engine.runner import Runner
from relume.engine.scheduler import Scheduler, StepPlan, Work
from relume.engine.submission import Submission
from relume.engine.suspects import Suspects
from relume.engine.tile_encoder import TileEncoder
from relume.loading.draft_head import LoadedHead
from relume.loading.model import LoadedModel
from relume.sampling.logits import Logits
from relume.types.errors import ConfigError, RelumeError
from relume.types.metrics import PipelineMetrics
from relume.types.scheduler_config import SchedulerConfig
from relume.types.statuses import GenerationStatus

if TYPE_CHECKING:
    from relume.loading.vision import LoadedTower

logger = logging.getLogger("relume")

_TOKENIZER_PROBE = "Do both models read this alike? 1234.5\n\tnaïve 東京"


@dataclass(slots=True)
class Totals:
    """Counts since the engine was built."""

    steps: int = 0
    prompt_tokens: int = 0  # this and the rest: of the requests that have ended
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


class Engine:
    """Nothing advances but in `step`, which runs in its caller's thread. All methods are thread-safe."""

    def __init__(
        self,
        model: LoadedModel,
        config: SchedulerConfig,
        graphs: GraphCache,
        draft: LoadedModel | LoadedHead | None = None,
        prompt_lookup: bool = False,
        replicas: int = 1,
        suppressed_tokens: Collection[int] = (),
        prompt_cache: PromptCacheOptions | None = None,
    ) -> None:
        """`replicas` is how many processes on this host run the same model, and share its memory."""
        models = _models(model, draft)
        runners, cache, self._allowance = assemble(models, config, graphs, replicas)
        self._prompt_cache = prompt_cache.open(cache, models) if prompt_cache else None
        self._step_seconds, self._most_tokens = 0.0, config.max_num_batched_tokens
        self._runner: Runner | None = runners[0]
        self._drafter = _drafter(model, draft, prompt_lookup, runners, config.block_size)
        self._scheduler, self._cache = Scheduler(config, cache), cache
        self._suspects = Suspects()
        self._last_failed: list[Job] = []  # those in the last step that broke off
        self._lock = TurnLock()
        self._jobs: dict[Request, Job] = {}  # the unfinished ones, in order of arrival
        self._mail: deque[Request] = deque()  # requests that are new or have ended: how other threads reach a step
        self._intake = Intake(model, config.enable_prefix_caching, cache.planner, self._mail.append, suppressed_tokens)
        self.adapters = self._intake.adapters
        self._graphs, self._load_report = graphs, model.report
        self._usages: deque[float] = deque(maxlen=1000)
        self._max_usage = 0.0
        self._last_requests = self._last_scheduled = 0
        self.totals = Totals()
        self.uses_boundaries = config.enable_prefix_caching and cache.planner is not None  # of a `Submission`
        self.tile_encoder: TileEncoder | None = None
        fork_watchers.add(self)

    def check(self, submission: Submission) -> None:
        """Raise what `submit` would, and queue nothing."""
        self.require_open()
        self._intake.job(submission, self._drafter)

    def submit(self, submission: Submission) -> Request:
        """Queue a request. Raises at once if it cannot be run."""
        self.require_open()
        job = self._intake.job(submission, self._drafter)
        with interrupts_held():
            self._jobs[job.request] = job
            self._mail.append(job.request)
        if self._runner is None:  # closed meanwhile
            self.close()
        return job.request

    def attach_tower(self, loaded: "LoadedTower") -> None:
        with self._lock:
            self.require_open()
            self.tile_encoder = TileEncoder(loaded, self._graphs)
            self._allowance.weight_bytes += host_bytes(loaded)
            if self._prompt_cache:
                self._prompt_cache.attach_tower(loaded)

    def could_hold(self, tokens: int) -> bool:
        """False if a sequence of this length is too long even for an empty KV cache."""
        with self._lock:
            return self._cache.could_hold(tokens)

    def warm_up(self) -> None:
        """Compile an accelerator's kernels and capture its graphs now. No block of a request or metric changes."""
        with self._lock, self._graphs.uncounted():
            runner = self.require_open()
            if self._drafter:  # first, so that a graph cache too small for both keeps the model's
                self._drafter.warm_up(self._most_tokens)
            runner.warm_up(self._most_tokens)

    def has_unfinished(self) -> bool:
        """Whether any request is not yet `done`."""
        return bool(self._jobs)

    def step(self) -> None:
        """Advance the batch. Ctrl-C takes effect when the step is complete.

        A request that fails ends as IGNORED, with a reason. An error of the back end is raised, and loses no request.
        """
        with interrupts_held(), self._lock, np.errstate(all="ignore"):
            runner = self.require_open()
            try:
                self._read_mail()
                self._read_disk()
                self._step(runner)
                self._read_mail()
            except BaseException:
                self._start_over()
                raise

    def isolate(self) -> Request | None:
        """After a step has raised, return the request that is to blame, for the caller to end.

        If that is not yet known, the next steps take the suspects one by one, until one fails again or all have passed.
        """
        with interrupts_held(), self._lock:
            self._read_mail()
            ran, self._last_failed = [job for job in self._last_failed if not job.request.done], []
            self._clear()
            guilty = self._suspects.accuse(ran, list(self._jobs.values()))
            return guilty.request if guilty else None

    def settle(self) -> None:
        """Make the stopped and cancelled requests `done` without computing anything. Waits for a running step."""
        with interrupts_held(), self._lock:
            self._read_mail()

    def close(self) -> None:
        """Cancel all requests, which keep their partial output, and let go of the models and the KV cache.

        It waits until the prompt cache is written.
        """
        with interrupts_held(), self._lock:
            self._runner = self._drafter = self.tile_encoder = None
            for request in list(self._jobs):
                request.cancel()
            self._read_mail()
            if self._prompt_cache:
                self._prompt_cache.finish_writing()
            self._graphs.clear()
            self.adapters.close()
            self._cache.close()
            self._allowance.close()

    def after_fork(self) -> None:
        """If another thread was in a step, that step is half done here, so the requests under way are cancelled."""
        torn, self._lock = self._lock.locked(), TurnLock()
        self.adapters.after_fork()
        if self._prompt_cache:
            self._prompt_cache.after_fork()
        for request in self._jobs:
            request.after_fork()
            if torn:
                request.cancel()
                request.publish({}, done=True)
        if torn:
            self._jobs.clear()
            self._clear()
            self._suspects = Suspects()
        self._mail.extend(self._jobs)  # one may have been half added

    def metrics(self) -> PipelineMetrics:
        usages = list(self._usages)
        return PipelineMetrics(
            requests=self._last_requests,
            scheduled_requests=self._last_scheduled,
            cache_usage=self._usage(),
            max_cache_usage=self._max_usage,
            avg_cache_usage=sum(usages) / len(usages) if usages else 0.0,
            cache_size_in_bytes=self._cache.budget.limit,
            graph_captures=self._graphs.captures,
            graph_hits=self._graphs.hits,
            graph_evictions=self._graphs.evictions,
            load_report=self._load_report,
        )

    def reset_cache_usage(self) -> None:
        """Start the maximum and the mean afresh."""
        self._usages.clear()
        self._max_usage = 0.0

    @property
    def is_closed(self) -> bool:
        return self._runner is None

    def require_open(self) -> Runner:
        if self._runner is None:
            raise RelumeError("this pipeline is closed; make a new one")
        return self._runner

    def _usage(self) -> float:
        return 100 * self._cache.usage

    def _step(self, runner: Runner) -> None:
        for job in self._suspects.let_in():
            self._scheduler.add(job)
        plan = self._scheduler.plan()
        for job in plan.too_large:
            job.request.outgrew_cache = True
            job.request.end(GenerationStatus.IGNORED, reason=self._cache.why_too_small())
        generated = {work.job: work.job.stats.generated_tokens for work in plan.works}
        self._last_requests, self._last_scheduled = len(self._jobs), len(generated)
        self._usages.append(usage := self._usage())
        self._max_usage = max(self._max_usage, usage)
        self.totals.steps += 1

        drafting, inference, sampling = self._run(runner, plan)
        ended, self._step_seconds = perf_counter(), drafting + inference + sampling
        for job, before in generated.items():
            if self._prompt_cache:
                self._prompt_cache.save(job)
            stats = job.stats
            stats.inference += inference
            stats.drafting += drafting
            if stats.generated_tokens > before:
                stats.steps.append(StepRecord(ended, inference, sampling, stats.generated_tokens - before))
            if not job.sequences:
                self._retire(job)
            elif outputs := job.take_outputs():
                job.request.publish(outputs)
        if plan.wanted:
            turn = (self.totals.steps - 1) % len(plan.wanted)
            self._encode(*list(plan.wanted.values())[turn])

    def _encode(self, job: Job, tile: Tile) -> None:
        """One tile a step, so that other requests go on and a cancel is soon heard."""
        assert self.tile_encoder and job.pictures
        started = perf_counter()
        try:
            job.stats.encoded_tiles += self.tile_encoder.supply(job.pictures, tile)
        except Exception as error:  # most likely no memory for a large picture, which must not hold up the others
            reason = f"a picture could not be encoded ({error!r:.200}); try a lower max_image_tokens"
            job.request.end(GenerationStatus.IGNORED, reason=reason)
        job.stats.vision += perf_counter() - started

    def _run(self, runner: Runner, plan: StepPlan) -> tuple[float, float, float]:
        """Returns the seconds spent on drafting, on the model and on sampling."""
        started = perf_counter()
        if self._drafter:
            self._drafter.propose(plan, self._scheduler)
        proposed = perf_counter()
        rows = runner.run([work.chunk for work in plan.works], _draws(plan) if runner.can_draw else ())
        sampling = sum(self._read_rows(work, rows) for work in plan.works)
        next(rows, None)  # the chunks after the last row of logits
        computed = perf_counter()
        if self._drafter:
            self._drafter.review(plan)
        return proposed - started + perf_counter() - computed, computed - proposed - sampling, sampling

    def _read_rows(self, work: Work, rows: Iterator[Logits | Drawn]) -> float:
        """Give the work's logits to its job, up to the first draft that differs from the token chosen."""
        stats, chunk = work.job.stats, work.chunk
        seconds = sum(self._read_row(work, next(rows)) for _ in range(chunk.logit_rows - work.drafted))
        drafts = chunk.tokens[len(chunk.tokens) - work.drafted :]
        for number, draft in enumerate(drafts):
            row = next(rows)  # it follows the draft, so it is of use only if that was right
            if work.accepted == number and work.accept(draft):
                seconds += self._read_row(work, row)
        stats.computed_tokens += len(chunk.tokens)
        stats.drafted_tokens += work.drafted
        stats.accepted_tokens += work.accepted
        return seconds

    def _read_row(self, work: Work, row: Logits | Drawn) -> float:
        """Returns the seconds that it took."""
        if work.job.request.status:
            return 0.0
        started = perf_counter()
        try:
            if isinstance(row, Drawn):
                work.job.read_drawn(work.sequence, row, self._cache)
            else:
                work.job.read(work.sequence, row, self._cache)
        except RelumeError as error:
            work.job.request.end(GenerationStatus.IGNORED, reason=str(error))
        except BaseException as error:
            work.job.request.end(GenerationStatus.IGNORED, reason=f"sampling failed with {error!r}")
            if not isinstance(error, Exception):
                raise
            logger.exception("A request failed while its next token was being chosen")
        return perf_counter() - started

    def _read_mail(self) -> None:
        while self._mail:
            if job := self._jobs.get(self._mail.popleft()):
                if job.request.status or not job.sequences:
                    self._retire(job)
                elif not (job in self._scheduler or self._waits_for_disk(job) or self._suspects.hold(job)):
                    self._scheduler.add(job)

    def _waits_for_disk(self, job: Job) -> bool:
        return bool(self._prompt_cache and self._prompt_cache.hold(job))

    def _read_disk(self) -> None:
        if self._prompt_cache and (job := self._prompt_cache.read(self._step_seconds)):
            self._mail.append(job.request)
            self._read_mail()

    def _retire(self, job: Job) -> None:
        request, stats = job.request, job.stats
        if self._prompt_cache:
            self._prompt_cache.leave(job)
        self._scheduler.remove(job)
        self._suspects.forget(job)
        job.cut_short(request.finish_reason)
        stats.ended = perf_counter()
        self.totals.prompt_tokens += stats.prompt_tokens
        self.totals.cached_tokens += stats.cached_tokens
        self.totals.generated_tokens += stats.generated_tokens
        self.totals.preemptions += stats.preemptions
        request.publish(job.take_outputs())
        request.end(GenerationStatus.FINISHED)
        request.publish({}, done=True)
        del self._jobs[request]
        if not self._jobs:
            self._cache.rest()

    def _start_over(self) -> None:
        """After a step that broke off no block can be trusted, so all requests compute their tokens again."""
        jobs = list(self._jobs.values())
        self._last_failed = self._scheduler.running or [job for job in jobs if job in self._scheduler]
        self._clear()
        for job in reversed(jobs):
            job.rewind()
            self._mail.appendleft(job.request)

    def _clear(self) -> None:
        """Forget all that the blocks hold, and where each job stands."""
        self._scheduler.clear()
        if self._prompt_cache:
            self._prompt_cache.forget_jobs()


def _draws(plan: StepPlan) -> list[Draw | None]:
    return [work.job.plain_draw(work.sequence, ahead) for work in plan.works for ahead in range(work.chunk.logit_rows)]


def _models(model: LoadedModel, draft: LoadedModel | LoadedHead | None) -> list[LoadedModel]:
    """Those that need caches. A head is part of its model."""
    if isinstance(draft, LoadedHead):
        size = model.weight_bytes + draft.weight_bytes
        key = model.weights_key and draft.weights_key and model.weights_key + draft.weights_key
        return [replace(model, decoder=draft.decoder, weight_bytes=size, weights_key=key)]
    return [model, draft] if draft else [model]


def _drafter(
    model: LoadedModel,
    draft: LoadedModel | LoadedHead | None,
    prompt_lookup: bool,
    runners: list[Runner],
    block_size: int,
) -> Drafter | None:
    lookup = PromptLookup(DraftCosts(model, block_size)) if prompt_lookup else None
    if draft is None:
        return lookup
    if isinstance(draft, LoadedHead):
        costs = HeadCosts(model, block_size, draft.step_bytes)
        return HeadDrafter(runners[0].for_head(draft.decoder), draft.decoder.has_own_keys, costs, lookup)
    if lookup:
        raise ConfigError("draft_model and prompt_lookup cannot be used together; choose one")
    return ModelDrafter(runners[1], _shared_vocabulary(model, draft), draft.decoder.context_length)


def _shared_vocabulary(model: LoadedModel, draft: LoadedModel) -> int:
    """How many token ids mean the same to both; one family's models pad their vocabularies differently."""
    if model.tokenizer.encode_ids(_TOKENIZER_PROBE, False) != draft.tokenizer.encode_ids(_TOKENIZER_PROBE, False):
        raise ConfigError(f"{draft.name} has another tokenizer than {model.name}; take a draft model of its family")
    return min(model.decoder.config.vocab_size, draft.decoder.config.vocab_size)
