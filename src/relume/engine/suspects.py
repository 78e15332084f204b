"""Finds the request that makes steps fail, by letting those of a failed step in again one at a time."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator

from relume.engine.jobs.job import Job

# A job that runs alone but keeps failing beside others, as when memory runs out, must not stall them for ever.
MOST_FAILED_TRIALS = 3


class Suspects:
    def __init__(self) -> None:
        self._held: OrderedDict[Job, None] = OrderedDict()  # the suspects, and then the jobs that wait for them
        self._bars: dict[Job, int] = {}  # a suspect is cleared once it has generated more tokens than this
        self._on_trial: Job | None = None
        self._failed_trials = Counter[Job]()

    def accuse(self, ran: Collection[Job], everyone: Collection[Job]) -> Job | None:
        """After a step with the jobs `ran` has failed, hold all back. Returns the guilty one, if that is known."""
        tried, self._on_trial = self._on_trial, None
        if tried:
            self._failed_trials[tried] += 1
        guilty = tried if tried and self._failed_trials[tried] == MOST_FAILED_TRIALS else None
        if len(ran) == 1:
            [guilty] = ran
        if not guilty:
            self._bars |= {job: job.stats.generated_tokens for job in ran}
        order = sorted(everyone, key=lambda job: (job is not tried, job not in self._bars))
        self._held = OrderedDict.fromkeys(order)
        if guilty:
            self._bars.clear()
        return guilty

    def hold(self, job: Job) -> bool:
        """Whether a new job must wait for the trials to end."""
        if waits := bool(self._held or self._on_trial):
            self._held.setdefault(job)
        return waits

    def let_in(self) -> Iterator[Job]:
        """Those that may join the next step."""
        if job := self._on_trial:
            if job.stats.generated_tokens <= self._bars[job]:
                return
            self._on_trial = None
            del self._bars[job]
        while self._held and not self._on_trial:
            job, _ = self._held.popitem(last=False)
            self._on_trial = job if job in self._bars else None
            yield job

    def forget(self, job: Job) -> None:
        self._held.pop(job, None)
        self._bars.pop(job, None)
        self._failed_trials.pop(job, None)
        if job is self._on_trial:
            self._on_trial = None
