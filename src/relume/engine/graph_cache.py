"""The least-recently-used cache of captured graphs."""

import os
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from relume.backends.backend import Executor, Forward, Graph, Inputs, Result
from relume.types.errors import ConfigError

DEFAULT_CAPACITY = 12
SIZED_BYTES = 256 << 20  # of all graphs that are bounded by their size
CAPACITY_VARIABLE = "RELUME_GRAPH_CACHE_CAPACITY"


def choose_capacity(requested: object) -> int:
    """The capacity asked for, else the environment's, else the default."""
    name = "graph_cache_capacity"
    if requested is None:
        name, text = CAPACITY_VARIABLE, os.environ.get(CAPACITY_VARIABLE, "").strip()
        requested = int(text) if text.isdecimal() else text or DEFAULT_CAPACITY
    if isinstance(requested, bool) or not isinstance(requested, int | np.integer) or requested < 0:
        raise ConfigError(f"{name} must be a whole number, 0 (no graphs) or more, not {requested!r}")
    return int(requested)


class GraphCache:
    """One for each engine, shared by its decoder, draft model and vision tower."""

    def __init__(self, capacity: int | None = None) -> None:
        self.capacity = choose_capacity(capacity)
        self.captures = self.hits = self.evictions = 0
        self._graphs: OrderedDict[Hashable, Graph[Any]] = OrderedDict()
        self._sized: set[Hashable] = set()

    def __len__(self) -> int:
        return len(self._graphs)

    def run(
        self,
        backend: Executor[Result],
        key: Hashable,
        forward: Forward,
        inputs: Inputs,
        largest: Callable[[], Inputs] | None = None,
        sized: bool = False,
    ) -> Result:
        """Run `forward` through the graph under `key`, which must name all that shapes it.

        A new graph is captured for inputs as large as `largest()`, or else as these.
        A `sized` one, of which there may be many large ones, also makes older ones go when they take too much memory.
        The result is valid until the next run.
        """
        if not self.capacity:
            return backend.run(forward, inputs)
        if key in self._graphs:
            self.hits += 1
            self._graphs.move_to_end(key)
        else:
            if len(self._graphs) == self.capacity:
                self._evict(next(iter(self._graphs)))
            self._graphs[key] = backend.capture(forward, largest() if largest else inputs)
            self.captures += 1
            if sized:
                self._bound_sized(key)
        graph: Graph[Result] = self._graphs[key]
        return graph.replay(inputs)

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """For passes that no request asked for."""
        counts = self.captures, self.hits, self.evictions
        try:
            yield
        finally:
            self.captures, self.hits, self.evictions = counts

    def clear(self) -> None:
        self._graphs.clear()
        self._sized.clear()

    def _bound_sized(self, newest: Hashable) -> None:
        older = [key for key in self._graphs if key in self._sized]
        self._sized.add(newest)
        while older and sum(self._graphs[key].bytes for key in self._sized) > SIZED_BYTES:
            self._evict(older.pop(0))

    def _evict(self, key: Hashable) -> None:
        del self._graphs[key]
        self._sized.discard(key)
        self.evictions += 1
