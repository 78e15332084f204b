"""Steps on an accelerator: decoding is padded to a few sizes, each a graph, and tokens are drawn on the device."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import numpy as np

from relume.backends.backend import Accelerator, Draw, Drawn, Forward, Inputs
from relume.backends.caches import CacheGroup, StateGroup
from relume.backends.ops import Batch, Rows
from relume.engine.graph_cache import GraphCache
from relume.engine.replay import FRESH_STATE
from relume.sampling.logits import Logits

PADDED_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)  # as many as a graph cache holds by default
_NARROWEST_TABLE = 8  # blocks


class DeviceSteps:
    """Each group comes with its null block, which belongs to no sequence. Padding uses only those.

    `forward` takes the names of a batch's fields, then the ops and the flattened batch.
    """

    def __init__(
        self,
        device: Accelerator,
        graphs: GraphCache,
        forward: Forward,
        groups: Sequence[tuple[CacheGroup, int]],
        block_size: int,
        longest_table: int,
        recurrent: bool,
    ) -> None:
        self._device, self._graphs, self._forward = device, graphs, forward
        self._groups, self._block_size, self._longest_table = groups, block_size, longest_table
        self._recurrent = recurrent
        self._rectangular = any(device.needs_rectangular_table(group) for group, _ in groups)

    def run(self, batch: Batch, draws: Sequence[Draw | None]) -> Sequence[Logits | Drawn]:
        """`draws` has an entry for each row of logits."""
        if self._graphs.capacity and batch.strengths is None and self._is_decoding(batch):
            logits = self._decode(batch)
        else:
            logits = self._device.steps.run(partial(self._forward, batch.present()), batch.flatten())
        return self._device.read_logits(logits, draws)

    def _is_decoding(self, batch: Batch) -> bool:
        """Whether every token needs logits: one a sequence, or more if drafts are being checked."""
        if len(batch.logit_rows) < len(batch.tokens) or batch.pictures is not None:
            return False
        # A graph computes all rows at once, which a recurrence over a sequence's drafts does not allow.
        return not self._recurrent or bool(np.diff(batch.table_starts).all())

    def _decode(self, batch: Batch) -> Rows:
        size = PADDED_SIZES[bisect_left(PADDED_SIZES, len(batch.tokens))]
        rows = np.arange(size, dtype=np.int32)
        table_end = int(batch.table_starts[-1] + batch.cache_indices[-1] // self._block_size + 1)
        starts = _padded(batch.table_starts, size, table_end)
        width = 0
        if self._rectangular:
            more_blocks = int(batch.last_visible.max()) // self._block_size
            width = min(max(_NARROWEST_TABLE, 1 << more_blocks.bit_length()), self._longest_table)
        padded = Batch(
            tokens=_padded(batch.tokens, size, 0),
            positions=_padded(batch.positions, size, 0),
            cache_indices=_padded(batch.cache_indices, size, 0),
            last_visible=_padded(batch.last_visible, size, 0),
            logit_rows=rows,
            table_starts=rows * width if width else starts,
            tables=[
                _padded_table(table, group, null_block, starts, width)
                for table, (group, null_block) in zip(batch.tables, self._groups, strict=True)
            ],
            ngrams=None if batch.ngrams is None else _padded(batch.ngrams, size, 0),
        )

        def largest() -> Inputs:
            longest = np.empty(size * self._longest_table + 1, np.int32)
            return padded._replace(tables=[longest if each.ndim == 1 else each for each in padded.tables]).flatten()

        present = padded.present()
        key, forward = (self._forward, present, size, width), partial(self._forward, present)
        return self._graphs.run(self._device.steps, key, forward, padded.flatten(), largest)


def _padded_table(table: Rows, group: CacheGroup, null_block: int, starts: Rows, width: int) -> Rows:
    """With a `width`, a block table gets a row of that many blocks for each token."""
    if isinstance(group, StateGroup):
        return _padded(table, len(starts), (FRESH_STATE, null_block))
    flat = np.append(table, np.int32(null_block))
    return flat.take(starts[:, None] + np.arange(width), mode="clip") if width else flat


def _padded(values: Rows, size: int, filler: int | tuple[int, int]) -> Rows:
    padded = np.full((size, *values.shape[1:]), filler, values.dtype)
    padded[: len(values)] = values
    return padded
