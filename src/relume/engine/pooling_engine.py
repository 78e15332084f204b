"""The step loop of an embedder or a reranker: pack whole texts, run them, pool, publish.

It takes the submissions and gives the requests of `Engine`, and is stepped in the same way. A text needs one pass and
leaves nothing behind, so there is no cache to manage and nothing to preempt.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from relume.backends.backend import Forward, Inputs, needs_warm_up
from relume.engine.engine import Totals
from relume.engine.graph_cache import GraphCache
from relume.engine.guards import TurnLock, fork_watchers, interrupts_held
from relume.engine.intake import checked_tokens
from relume.engine.jobs.pooling import Floats, PoolingJob
from relume.engine.request import Request, RequestStats
from relume.engine.submission import Pooling, Submission
from relume.engine.warm_up import warm_up_encoder
from relume.loading.encoder import LoadedEncoder
from relume.models.encoder import Text
from relume.types.errors import ConfigError, InputError, RelumeError
from relume.types.metrics import PipelineMetrics
from relume.types.statuses import GenerationStatus

STEP_TOKENS = 1024  # a longer text has a step to itself


class PoolingEngine:
    """Nothing advances but in `step`, which runs in its caller's thread. All methods are thread-safe."""

    def __init__(self, model: LoadedEncoder, graphs: GraphCache) -> None:
        self._model: LoadedEncoder | None = model
        self._graphs, self._load_report = graphs, model.report
        self._lock = TurnLock()
        self._jobs: dict[Request, PoolingJob] = {}  # the unfinished ones
        self._mail: deque[Request] = deque()  # requests that are new or have ended
        self._waiting: OrderedDict[Hashable, OrderedDict[PoolingJob, None]] = OrderedDict()  # by caller, in turn
        self._last_ran: list[PoolingJob] = []
        self._suspects: list[PoolingJob] = []  # of a step that broke off; each runs alone
        self._last_requests = 0
        self.totals = Totals()
        fork_watchers.add(self)

    def check(self, submission: Submission) -> None:
        """Raise what `submit` would, and queue nothing."""
        self._job(submission)

    def submit(self, submission: Submission) -> Request:
        """Queue a request, whose result will be its `vector`. Raises at once if it cannot be run."""
        job = self._job(submission)
        with interrupts_held():
            self._jobs[job.request] = job
            self._mail.append(job.request)
        if self._model is None:  # closed meanwhile
            self.close()
        return job.request

    def warm_up(self) -> None:
        """As `Engine.warm_up`."""
        with self._lock:
            if needs_warm_up((model := self.require_open()).backend):
                warm_up_encoder(model, STEP_TOKENS)

    def has_unfinished(self) -> bool:
        return bool(self._jobs)

    def step(self) -> None:
        """Run one pass. An error of the back end is raised, and loses no request."""
        with interrupts_held(), self._lock, np.errstate(all="ignore"):
            model = self.require_open()
            self._read_mail()
            self._last_requests, self._last_ran = len(self._jobs), self._choose()
            if self._last_ran:
                self._run(model, self._last_ran)
            self._read_mail()

    def isolate(self) -> Request | None:
        """As `Engine.isolate`."""
        with interrupts_held(), self._lock:
            self._read_mail()
            if len(self._last_ran) == 1:
                return self._last_ran[0].request
            self._suspects = self._last_ran[:]
            return None

    def settle(self) -> None:
        """Make the cancelled requests `done` without computing anything. Waits for a running step."""
        with interrupts_held(), self._lock:
            self._read_mail()

    def close(self) -> None:
        """Cancel all requests, and let go of the model."""
        with interrupts_held(), self._lock:
            self._model = None
            for request in list(self._jobs):
                request.cancel()
            self._read_mail()
            self._graphs.clear()

    def after_fork(self) -> None:
        """The threads that waited for the requests under way are gone."""
        self._lock = TurnLock()
        for request in self._jobs:
            request.after_fork()
            request.cancel()
            request.publish({}, done=True)
        self._jobs.clear()
        self._waiting.clear()

    def metrics(self) -> PipelineMetrics:
        return PipelineMetrics(
            requests=self._last_requests,
            scheduled_requests=len(self._last_ran),
            graph_captures=self._graphs.captures,
            graph_hits=self._graphs.hits,
            graph_evictions=self._graphs.evictions,
            load_report=self._load_report,
        )

    def require_open(self) -> LoadedEncoder:
        if (model := self._model) is None:
            raise RelumeError("this pipeline is closed; make a new one")
        return model

    def _job(self, submission: Submission) -> PoolingJob:
        config, pooling = self.require_open().encoder.config, submission.pooling or Pooling()
        tokens = checked_tokens(submission.tokens, config.vocab_size, config.context_length)
        modes = pooling.modes or config.pooling or ("cls",)
        if not config.head_takes(modes):
            raise ConfigError("this model's dense layers need its own pooling; leave pooling_type out")
        if not 0 <= pooling.skipped < len(tokens):
            raise InputError("the text has no tokens after its prompt; give a longer one")
        request = Request(RequestStats(len(tokens)), 1, self._mail.append)
        caller = request if submission.caller is None else submission.caller
        return PoolingJob(request, Text(tokens, pooling.second), replace(pooling, modes=modes), caller)

    def _read_mail(self) -> None:
        while self._mail:
            if job := self._jobs.get(self._mail.popleft()):
                if job.request.status:
                    self._retire(job)
                else:
                    self._waiting.setdefault(job.caller, OrderedDict())[job] = None

    def _retire(self, job: PoolingJob) -> None:
        own = self._waiting.get(job.caller, OrderedDict())
        own.pop(job, None)
        if not own:
            self._waiting.pop(job.caller, None)
        job.request.stats.ended = perf_counter()
        self.totals.prompt_tokens += job.request.stats.prompt_tokens
        job.request.publish({}, done=True)
        del self._jobs[job.request]

    def _choose(self) -> list[PoolingJob]:
        """A text of each caller in turn. The caller whose text does not fit is the first of the next step."""
        self._suspects = [job for job in self._suspects if not job.request.done]
        if self._suspects:
            return self._suspects[:1]
        chosen: list[PoolingJob] = []
        room = STEP_TOKENS
        turns = deque(iter(own) for own in islice(self._waiting.values(), STEP_TOKENS))
        while turns:
            if job := next(own := turns.popleft(), None):
                if (room := room - len(job.text.tokens)) < 0 and chosen:
                    break
                chosen.append(job)
                turns.append(own)
        for job in chosen:
            self._waiting.move_to_end(job.caller)
        return chosen

    def _run(self, model: LoadedEncoder, jobs: list[PoolingJob]) -> None:
        started, encoder = perf_counter(), model.encoder
        starts = list(accumulate((len(job.text.tokens) for job in jobs), initial=0))
        # If each text needs one row, the last layer goes on with just those.
        wanted = [start + row for job, start in zip(jobs, starts, strict=False) if (row := job.only_row) is not None]
        wanted = wanted if len(wanted) == len(jobs) else []
        rows = self._replay(model, encoder.forward, encoder.inputs([job.text for job in jobs], wanted))
        if wanted:
            pooled = list(rows.copy())
        else:
            pooled = [job.pool(rows[starts[index] : starts[index + 1]]) for index, job in enumerate(jobs)]
        if encoder.config.head:
            pooled = list(self._replay(model, encoder.head, [np.stack(pooled)]))
        self.totals.steps += 1
        seconds = perf_counter() - started
        for job, row in zip(jobs, pooled, strict=True):
            request = job.request
            request.stats.computed_tokens, request.stats.inference = len(job.text.tokens), seconds
            if np.isfinite(row).all():
                request.vector = job.finish(row)
                request.end(GenerationStatus.FINISHED)
            else:
                request.end(GenerationStatus.IGNORED, reason="the model gave NaN or infinity; check its weights")

    def _replay(self, model: LoadedEncoder, forward: Forward, inputs: Inputs) -> Floats:
        rows = max(STEP_TOKENS, 1 << (len(inputs[0]) - 1).bit_length())
        largest = partial(_with_rows, inputs, rows)
        return self._graphs.run(
            model.backend, (forward, len(inputs), rows), forward, inputs, largest, rows > STEP_TOKENS
        )


def _with_rows(inputs: Inputs, rows: int) -> list[NDArray[np.generic]]:
    return [np.empty((rows, *each.shape[1:]), each.dtype) for each in inputs]
