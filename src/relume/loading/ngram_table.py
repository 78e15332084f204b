"""A model's tables of n-grams, which stay in its files. Each step reads the few rows that its tokens need."""

import mmap
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from relume.backends.backend import PackedRows
from relume.backends.cpu.backend import CpuBackend
from relume.formats.checkpoint import Checkpoint
from relume.formats.rows import SourceRows, rows_of
from relume.models.blocks.ngrams import Ngrams

# Reading a row maps up to 64 KiB of the file, so this keeps at most 64 MiB of it in the process.
_ROWS_BETWEEN_RELEASES = 1024


class NgramTable:
    def __init__(self, checkpoint: Checkpoint, layers: Sequence[Ngrams]) -> None:
        self._tables = [(each.hash, [rows_of(checkpoint.tensors[name]) for name in each.table]) for each in layers]
        self._mappings, self._rows_mapped = checkpoint.mappings, 0
        self._cpu = CpuBackend(threads=1)  # whatever device runs the model
        self._advise(mmap.MADV_RANDOM)  # or each row would read megabytes after it from the disk

    def __call__(self, latest: NDArray[np.int64]) -> NDArray[np.float32]:
        """Each token's rows, side by side. `latest` is as `NgramHash.row_ids` takes it."""
        found = [self._look_up(shards, hashing.row_ids(latest).ravel()) for hashing, shards in self._tables]
        return np.hstack([rows.reshape(len(latest), -1) for rows in found])

    def _look_up(self, shards: Sequence[SourceRows], ids: NDArray[np.int64]) -> NDArray[np.float32]:
        starts = np.cumsum([0, *(shard.rows for shard in shards)])
        numbers = starts.searchsorted(ids, side="right") - 1
        kind, columns = shards[0].type, shards[0].columns
        stored = np.empty((len(ids), kind.row_bytes(columns)), np.uint8)
        for target, number, row in zip(stored, numbers.tolist(), (ids - starts[numbers]).tolist(), strict=True):
            target[:] = shards[number].read(row, row + 1)
            self._rows_mapped += 1
            if self._rows_mapped == _ROWS_BETWEEN_RELEASES:
                self._advise(mmap.MADV_DONTNEED)
                self._rows_mapped = 0

        # The embedding kernel reads every tensor type.
        packed = np.empty(self._cpu.packed_size(kind, len(ids), columns), np.uint8)
        self._cpu.pack(kind, stored, packed)
        matrix = self._cpu.matrix([PackedRows(kind, len(ids), columns, packed)])
        return self._cpu.run(lambda ops, rows: ops.embed(matrix, rows), [np.arange(len(ids), dtype=np.int32)])

    def _advise(self, advice: int) -> None:
        for mapping in self._mappings:
            mapping.madvise(advice)
