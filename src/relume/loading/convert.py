"""Turns a plan's weights into a back end's layout, a few megabytes at a time."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from relume.backends.backend import PACK_ROWS, Backend
from relume.backends.memory import reserve
from relume.formats.checkpoint import Checkpoint
from relume.formats.tensors import TensorType, to_float32
from relume.loading.options import LoadOptions
from relume.loading.placement import place, target_type
from relume.loading.quantize import quantize
from relume.loading.recipe import Recipe
from relume.loading.stages import Stages
from relume.loading.store.digests import Identity
from relume.loading.store.entry import Contents, Write
from relume.sources.resolve import Source
from relume.types.errors import ModelError

Bytes = NDArray[np.uint8]

PIECE_BYTES = 2 << 20


@dataclass(frozen=True, slots=True)
class _Piece:
    """Consecutive rows, and where they go."""

    rows: Bytes
    stored_as: TensorType
    target: TensorType
    start: int
    size: int
    spent: Bytes | None  # the file's bytes that are not needed after this piece


class Conversion:
    """Making one checks the whole model. No matrix is read until it runs."""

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
            self._plan = recipe.plan
            self._quantize = None if recipe.keep_types else options.quantize
            self._placement = place(recipe.plan, backend, self._quantize)
        # Through JSON, so that the details are just what the cache would give back.
        self.contents = Contents(self._placement, json.loads(json.dumps(recipe.details)), recipe.tokenizer)

    def run(self, write: Write) -> None:
        """Give `write` all the bytes, in order."""
        threads = self._options.threads or _usable_cores()
        written = 0
        with self._stages.timing("convert"), ThreadPoolExecutor(threads) as pool, self._progress_bar() as show:
            for start, data in self._converted(pool, ahead=threads + 1):
                write(np.zeros(start - written, np.uint8))
                write(data)
                written = start + len(data)
                show(written)
        if _identities(self.source) != self._identities:
            raise self.source_changed()

    def run_in_memory(self) -> Bytes:
        data = rest = reserve(self._placement.size)

        def write(piece: Bytes) -> None:
            nonlocal rest
            rest[: len(piece)] = piece
            rest = rest[len(piece) :]

        self.run(write)
        data.flags.writeable = False
        return data

    def source_changed(self) -> ModelError:
        return ModelError(f"{self.source.name} changed while it was being loaded. Try again when it is complete.")

    def _converted(self, pool: ThreadPoolExecutor, ahead: int) -> Iterator[tuple[int, Bytes]]:
        pending: deque[tuple[_Piece, Future[Bytes]]] = deque()
        pieces = self._pieces()
        while True:
            while len(pending) < ahead and (following := next(pieces, None)):
                pending.append((following, pool.submit(self._pack, following)))
            if not pending:
                break
            piece, packed = pending.popleft()
            yield piece.start, packed.result()
            if piece.spent is not None:
                self._checkpoint.release(piece.spent)
        for name, values in self._plan.vectors.items():
            yield self._placement.vectors[name][0], values.ravel().view(np.uint8)

    def _pieces(self) -> Iterator[_Piece]:
        for name, parts in self._plan.matrices.items():
            start = self._placement.matrices[name][0].start
            for part in parts:
                target = target_type(name, part, self._quantize)
                rows = part.read()
                in_file = rows.flags.c_contiguous and np.may_share_memory(rows, part.origin)
                step = max(1, PIECE_BYTES // (rows.shape[1] * PACK_ROWS)) * PACK_ROWS
                for first in range(0, part.rows, step):
                    some = rows[first : first + step]
                    size = self._backend.packed_size(target, len(some), part.columns)
                    spent = part.origin if first + step >= part.rows else some.ravel() if in_file else None
                    yield _Piece(some, part.type, target, start, size, spent)
                    start += size

    def _pack(self, piece: _Piece) -> Bytes:
        rows = np.ascontiguousarray(piece.rows)
        if piece.target is not piece.stored_as:
            rows = quantize(to_float32(rows, piece.stored_as), piece.target)
        packed = np.zeros(piece.size, np.uint8)
        self._backend.pack(piece.target, rows, packed)
        return packed

    @contextmanager
    def _progress_bar(self) -> Iterator[Callable[[int], None]]:
        if not self._options.progress:
            yield lambda done: None
            return
        from rich.console import Console
        from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

        columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TimeRemainingColumn()
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
            task = bar.add_task(f"Converting {self.source.name}", total=self._placement.size)
            yield lambda done: bar.update(task, completed=done)


def _identities(source: Source) -> list[Identity] | None:
    try:
        return [Identity.of(file) for file in source.files.values() if isinstance(file, Path)]
    except OSError:
        return None


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
