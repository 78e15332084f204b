"""Steps on an accelerator: decoding is padded to a few sizes, each a graph, and tokens are drawn on the device."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import numpy as np

from relume.backends.backend import Accelerator, Draw, Drawn, Forward, Inputs
from relume.backends.ops import Batch, Rows
from relume.engine.graph_cache import GraphCache
from relume.sampling.logits import Row

PADDED_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)  # as many as a graph cache holds by default
_NARROWEST_TABLE = 8  # blocks


class DeviceSteps:
    """`null_block` belongs to no sequence: padding stores its keys and values there, and sees only those.

    `forward` takes the names of a batch's fields, then the ops and the flattened batch.
    """

    def __init__(
        self, device: Accelerator, graphs: GraphCache, forward: Forward, null_block: int, block_size: int, longest: int
    ) -> None:
        self._device, self._graphs, self._forward = device, graphs, forward
        self._null_block, self._block_size, self._longest_table = null_block, block_size, longest

    def run(self, batch: Batch, draws: Sequence[Draw | None]) -> Sequence[Row | Drawn]:
        """`draws` has an entry for each row of logits."""
        if self._graphs.capacity and len(batch.logit_rows) == len(batch.tokens) and batch.pictures is None:
            logits = self._decode(batch)
        else:
            logits = self._device.steps.run(partial(self._forward, batch.present()), batch.flatten())
        return self._device.read_logits(logits, draws)

    def _decode(self, batch: Batch) -> Rows:
        """Every token needs logits: one a sequence, or more if drafts are being checked."""
        size = PADDED_SIZES[bisect_left(PADDED_SIZES, len(batch.tokens))]
        tables = [np.append(table, np.int32(self._null_block)) for table in batch.tables]
        starts = _padded(batch.table_starts, size, len(tables[0]) - 1)
        rows = np.arange(size, dtype=np.int32)
        width = 0
        if self._device.rectangular_tables:
            more_blocks = int(batch.last_visible.max()) // self._block_size
            width = min(max(_NARROWEST_TABLE, 1 << more_blocks.bit_length()), self._longest_table)
            tables = [table.take(starts[:, None] + np.arange(width), mode="clip") for table in tables]
            starts = rows * width
        padded = Batch(
            tokens=_padded(batch.tokens, size, 0),
            positions=_padded(batch.positions, size, 0),
            cache_indices=_padded(batch.cache_indices, size, 0),
            last_visible=_padded(batch.last_visible, size, 0),
            logit_rows=rows,
            table_starts=starts,
            tables=tables,
        )

        def largest() -> Inputs:
            longest = np.empty(size * self._longest_table + 1, np.int32)
            return (padded if width else padded._replace(tables=[longest] * len(tables))).flatten()

        present = padded.present()
        key, forward = (self._forward, present, size, width), partial(self._forward, present)
        return self._graphs.run(self._device.steps, key, forward, padded.flatten(), largest)


def _padded(values: Rows, size: int, filler: int) -> Rows:
    padded = np.full((size, *values.shape[1:]), filler, np.int32)
    padded[: len(values)] = values
    return padded
