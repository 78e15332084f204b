"""Where a load's time goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter


class Stages:
    """Milliseconds by stage. Time in a nested stage does not count for the one around it."""

    def __init__(self) -> None:
        self.times = dict.fromkeys(("read", "convert", "write", "map", "tokenizer"), 0.0)
        self._started = perf_counter()

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        before = self.total - sum(self.times.values())
        try:
            yield
        finally:
            self.times[stage] += self.total - sum(self.times.values()) - before

    @property
    def total(self) -> float:
        return (perf_counter() - self._started) * 1000
