"""Steps on an accelerator: decoding is padded to a few sizes, each a graph, and tokens are drawn on the device."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from relume.backends.backend import Accelerator, Draw, Drawn, Forward, Inputs
from relume.backends.ops import Batch, Rows
from relume.engine.graph_cache import GraphCache
from relume.sampling.logits import Row

PADDED_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)  # as many as a graph cache holds by default
_NARROWEST_TABLE = 8  # blocks


class DeviceSteps:
    """`null_block` belongs to no sequence: padding stores its keys and values there, and sees only those."""

    def __init__(
        self, device: Accelerator, graphs: GraphCache, forward: Forward, null_block: int, block_size: int, longest: int
    ) -> None:
        self._device, self._graphs, self._forward = device, graphs, forward
        self._null_block, self._block_size, self._longest_table = null_block, block_size, longest

    def run(self, inputs: Inputs, draws: Sequence[Draw | None]) -> Sequence[Row | Drawn]:
        """`draws` has an entry for each row of logits."""
        batch = Batch(*inputs)
        if self._graphs.capacity and len(batch.logit_rows) == len(batch.tokens) and batch.pictures is None:
            logits = self._decode(batch)
        else:
            logits = self._device.steps.run(self._forward, inputs)
        return self._device.read_logits(logits, draws)

    def _decode(self, batch: Batch) -> Rows:
        """Every token needs logits: one a sequence, or more if drafts are being checked."""
        size = PADDED_SIZES[bisect_left(PADDED_SIZES, len(batch.tokens))]
        table = np.append(batch.block_table, np.int32(self._null_block))
        starts = _padded(batch.table_starts, size, len(table) - 1)
        rows = np.arange(size, dtype=np.int32)
        width = 0
        if self._device.rectangular_tables:
            more_blocks = int(batch.last_visible.max()) // self._block_size
            width = min(max(_NARROWEST_TABLE, 1 << more_blocks.bit_length()), self._longest_table)
            table, starts = table.take(starts[:, None] + np.arange(width), mode="clip"), rows * width
        columns = [_padded(column, size, 0) for column in batch[: Batch._fields.index("table_starts")]]

        def largest() -> Inputs:
            return *columns, starts, table if width else np.empty(size * self._longest_table + 1, np.int32), rows

        key = self._forward, size, width
        return self._graphs.run(self._device.steps, key, self._forward, (*columns, starts, table, rows), largest)


def _padded(values: Rows, size: int, filler: int) -> Rows:
    padded = np.full((size, *values.shape[1:]), filler, np.int32)
    padded[: len(values)] = values
    return padded
