"""Turns a model's files into a stream of converted bytes: source, plan, pieces, and on to whoever writes them."""

import json
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from relume.backends.backend import Backend
from relume.backends.cores import default_threads
from relume.backends.memory import reserve
from relume.formats.checkpoint import Checkpoint
from relume.formats.rows import SourceRows
from relume.loading.bf16 import as_bf16_where_exact
from relume.loading.options import LoadOptions
from relume.loading.pieces import cut
from relume.loading.placement import place
from relume.loading.recipe import PlannedWeights, Recipe
from relume.loading.stages import Stages
from relume.loading.store.digests import Identity
from relume.loading.store.entry import Contents
from relume.loading.type_mix import count_substituted
from relume.sources.resolve import Source
from relume.types.errors import ModelError

log = logging.getLogger("relume")

Bytes = NDArray[np.uint8]


class _Weights(NamedTuple):
    matrices: Mapping[str, Sequence[SourceRows]]
    vectors: Mapping[str, NDArray[np.float32]]


class Conversion:
    """Making one checks the whole model, and finds each matrix's type. Nothing is converted until it runs."""

    def __init__(
        self,
        source: Source,
        read_recipe: Callable[[Checkpoint], Recipe],
        backend: Backend,
        options: LoadOptions,
        stages: Stages,
    ) -> None:
        self.source = source
        self._backend = backend
        self._options = options
        self._stages = stages
        with stages.timing("read"):
            self._identities = _identities(source)
            self._checkpoint = source.open()
            recipe = read_recipe(self._checkpoint)
            _warn_of_expanded(source.name, recipe.plan.matrices)
            self._plan = recipe.plan
            self._quantize = None if recipe.keep_types else options.quantize
            if backend.prefers_bf16 and not self._quantize:
                matrices = as_bf16_where_exact(recipe.plan.matrices, self._checkpoint.release)
                self._plan = _Weights(matrices, recipe.plan.vectors)
            self._placement = place(self._plan, backend, self._quantize)
            if self._quantize == "q4_k":
                _warn_of_substitutes(source.name, self._plan)
        # Through JSON, so that the details are just what the cache would give back.
        self.contents = Contents(self._placement, json.loads(json.dumps(recipe.details)), recipe.tokenizer)

    def converted(self) -> Generator[Bytes, None, None]:
        """All the converted bytes, in order. Close it to stop its threads early."""
        threads = self._options.threads or default_threads()
        done = 0
        label = f"{'Quantising' if self._quantize else 'Converting'} {self.source.name}"
        progress = _progress_bar(label, self._placement.size, self._options.progress)
        with ThreadPoolExecutor(threads) as pool, progress as show:
            for offset, data in chain(self._matrices(pool, ahead=threads + 1), self._vectors()):
                yield np.zeros(offset - done, np.uint8)
                yield data
                done = offset + len(data)
                show(done)
        if _identities(self.source) != self._identities:
            raise self.source_changed()

    def in_memory(self) -> Bytes:
        data, done = reserve(self._placement.size), 0
        with self._stages.timing("convert"), closing(self.converted()) as pieces:
            for piece in pieces:
                data[done : done + len(piece)] = piece
                done += len(piece)
        data.flags.writeable = False
        return data

    def source_changed(self) -> ModelError:
        return ModelError(f"{self.source.name} changed while it was being loaded. Try again when it is complete.")

    def _matrices(self, pool: ThreadPoolExecutor, ahead: int) -> Iterator[tuple[int, Bytes]]:
        """Each piece's offset and bytes. Only `ahead` pieces are in memory at once, however large the model is."""
        pieces = cut(self._plan, self._placement, self._backend, self._quantize)
        started = ((piece, pool.submit(piece.pack, self._backend)) for piece in pieces)
        pending = deque(islice(started, ahead))
        while pending:
            piece, packing = pending.popleft()
            with self._stages.timing("convert"):
                packed = packing.result()
                for data in piece.source.spent(piece.start, piece.stop):
                    self._checkpoint.release(data)
            yield piece.offset, packed
            pending.extend(islice(started, 1))

    def _vectors(self) -> Iterator[tuple[int, Bytes]]:
        for name, values in self._plan.vectors.items():
            yield self._placement.vectors[name][0], values.ravel().view(np.uint8)


def _warn_of_expanded(model: str, matrices: Mapping[str, Sequence[SourceRows]]) -> None:
    if count := sum(any(part.expanded for part in parts) for parts in matrices.values()):
        log.warning("%d matrices of %s become F32, as no quantised type fits their groups of weights.", count, model)


def _warn_of_substitutes(model: str, plan: PlannedWeights) -> None:
    if count := count_substituted(plan):
        log.warning(
            "%d of the %d matrices of %s become the larger Q5_0 or Q8_0, as their row length is no multiple of 256.",
            count,
            len(plan.matrices),
            model,
        )


@contextmanager
def _progress_bar(label: str, size: int, shown: bool) -> Iterator[Callable[[int], None]]:
    if not shown:
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(label, total=size)
        yield lambda done: bar.update(task, completed=done)


def _identities(source: Source) -> list[Identity] | None:
    try:
        return [Identity.of(file) for file in source.files.values() if isinstance(file, Path)]
    except OSError:
        return None
