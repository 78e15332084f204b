"""The prompt cache as the engine sees it."""

import logging
from time import perf_counter, time_ns
from typing import TYPE_CHECKING, NamedTuple

from relume.engine.cache.disk.keys import tower_key
from relume.engine.cache.disk.pieces import Pieces
from relume.engine.cache.disk.reading import Reading
from relume.engine.cache.disk.selection import Selection
from relume.engine.cache.disk.writer import Writer
from relume.engine.cache.manager import CacheManager
from relume.engine.jobs.job import Job
from relume.loading.model import LoadedModel
from relume.loading.store.prompt_folder import PromptFolder

if TYPE_CHECKING:
    from relume.loading.vision import LoadedTower

logger = logging.getLogger("relume")

SHORTEST_PROMPT = 256
_LEAST_READING_SECONDS = 0.025
_MOST_UNSTARTED = 2


class _Followed(NamedTuple):
    pieces: Pieces
    selection: Selection
    arrived: int  # by the clock, which is the time of use of all its pieces


class PromptCache:
    """A job's life: `hold`, and perhaps `read`, before it is scheduled; `save` after each of its steps; `leave`.

    Blocks are indexed before they are computed, so none of this may be called between a step's plan and its end.
    """

    def __init__(self, cache: CacheManager, models: list[LoadedModel], key: bytes, folder: PromptFolder, limit: int):
        self._cache, self._key, self._files = cache, key, folder.files_for(key)
        self._writer = Writer(folder, self._files, " with ".join(model.name for model in models), limit)
        self._longest = min(model.decoder.context_length for model in models)  # a draft model computes no further
        self._tower_key: bytes | None = None
        self._followed: dict[Job, _Followed] = {}
        self._readings: dict[Job, Reading] = {}  # in order of arrival
        self._unstarted: list[Job] = []  # these were read for, and have yet to take up their blocks

    def attach_tower(self, tower: "LoadedTower") -> None:
        self._tower_key = tower_key(tower)
        if not self._tower_key:
            logger.warning(
                "The prompt cache keeps nothing from a prompt's first picture on, "
                "since the vision tower is not on the CPU or has no model cache."
            )

    def hold(self, job: Job) -> bool:
        """Whether a job must wait for the disk. If so, `read` returns it later."""
        sequence, size = job.sequences[0], self._cache.block_size
        is_new = job not in self._followed and not job.stats.computed_tokens
        # A salt keeps a request to itself, so no salted one is written or looked up.
        if is_new and len(sequence.tokens) >= SHORTEST_PROMPT and sequence.digests[:1] == [sequence.root("")]:
            longest = sequence.pictures.tiles[0].start if sequence.pictures and not self._tower_key else self._longest
            pieces = Pieces(sequence, self._cache.groups, size, (self._key, self._tower_key or b""))
            self._followed[job] = _Followed(pieces, Selection(pieces, min(longest, self._longest)), time_ns())
            limit = min(longest, job.first_logits(sequence))
            reading = Reading(self._files, pieces, self._cache.hit_length(sequence, limit) // size, limit // size)
            if not reading.is_finished:
                self._readings[job] = reading
        return job in self._readings

    def read(self, step_seconds: float) -> Job | None:
        """Read for about as long as a step takes. Returns a job that need wait no longer, if there is one."""
        if not (self._readings and (job := self._next_to_read())):
            return None
        reading, deadline = self._readings[job], perf_counter() + max(step_seconds, _LEAST_READING_SECONDS)
        while not reading.is_finished:
            reading.advance(deadline)
            if perf_counter() > deadline and not reading.is_finished:
                return None
        del self._readings[job]
        self._unstarted.append(job)
        return job

    def save(self, job: Job, ending: bool = False) -> None:
        if (followed := self._followed.get(job)) and job.stats.computed_tokens:
            sequence = followed.pieces.sequence
            computed = len(sequence.tokens) - 1 if ending and not sequence.tables else sequence.published
            if pieces := followed.selection.take(computed, job.stats.cached_tokens, ending):
                self._writer.add(pieces, followed.arrived)

    def leave(self, job: Job) -> None:
        self.save(job, ending=True)
        self._followed.pop(job, None)
        self._readings.pop(job, None)
        if job in self._unstarted:
            self._unstarted.remove(job)

    def forget_jobs(self) -> None:
        """When the cache has been cleared."""
        self._followed, self._readings, self._unstarted = {}, {}, []

    def after_fork(self) -> None:
        self._writer.after_fork()

    def finish_writing(self) -> None:
        self._writer.finish()

    def _next_to_read(self) -> Job | None:
        """Reading far ahead would push out what was read before. But one caller's queue must not hold up the rest."""
        self._unstarted = [job for job in self._unstarted if not _has_started(job)]
        if len(self._unstarted) >= _MOST_UNSTARTED:
            return None
        served = {job.caller for job in self._unstarted}
        return next((job for job in self._readings if job.caller not in served), None)


def _has_started(job: Job) -> bool:
    return bool(job.stats.computed_tokens or job.stats.cached_tokens)
