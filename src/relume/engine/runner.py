"""Runs a step's chunks through the decoder, in replays of bounded size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat
from typing import overload

import numpy as np
from numpy.typing import NDArray

from relume.backends.backend import Accelerator, Backend, Draw, Drawn, Inputs
from relume.backends.ops import Batch, KVCache, Ops, Rows
from relume.engine.device_steps import PADDED_SIZES, DeviceSteps
from relume.engine.graph_cache import GraphCache
from relume.engine.pictures import Pictures
from relume.models.decoder import Decoder
from relume.sampling.logits import Row

STEP_TOKENS = 512
# On a CPU. Longer replays are no faster there, and their buffers take more memory.
REPLAY_TOKENS = 256
REPLAY_LOGIT_ROWS = 64


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence, to be computed in this step."""

    tokens: Sequence[int]
    start: int  # the cache index of the first token
    blocks: Sequence[int]  # the sequence's blocks, from its first to at least the one that holds the last token
    logit_rows: int  # how many of the last tokens need logits
    pictures: Pictures | None = None  # the tiles among these tokens must have their rows


@dataclass(slots=True)
class _Replay:
    """The part of a step that one replay computes."""

    most_tokens: int
    most_logit_rows: int
    tokens: list[int] = field(default_factory=list)
    cache_indices: list[int] = field(default_factory=list)
    table_starts: list[int] = field(default_factory=list)
    block_table: list[int] = field(default_factory=list)
    logit_rows: list[int] = field(default_factory=list)
    # Of chunks with pictures: the first row, and the cache indices from and up to which it goes.
    illustrated: list[tuple[Pictures, int, int, int]] = field(default_factory=list)

    def take(self, chunk: Chunk, done: int, block_size: int) -> int:
        """Add what fits of `chunk` after its first `done` tokens, and return how far that gets."""
        first_wanted = max(done, len(chunk.tokens) - chunk.logit_rows)
        end = min(
            len(chunk.tokens),
            done + self.most_tokens - len(self.tokens),
            first_wanted + self.most_logit_rows - len(self.logit_rows),
        )
        if chunk.pictures and (tile := chunk.pictures.split_by(chunk.start + end)):
            end = max(done, tile.start - chunk.start)
        if end > done:
            if chunk.pictures:
                self.illustrated.append((chunk.pictures, len(self.tokens), chunk.start + done, chunk.start + end))
            shift = len(self.tokens) - done
            self.logit_rows += range(first_wanted + shift, end + shift)
            self.tokens += chunk.tokens[done:end]
            self.cache_indices += range(chunk.start + done, chunk.start + end)
            self.table_starts += [len(self.block_table)] * (end - done)
            self.block_table += chunk.blocks[: -(-(chunk.start + end) // block_size)]
        return end

    def inputs(self) -> Inputs:
        column = partial(np.array, dtype=np.int32)
        indices = column(self.cache_indices)
        positions = indices.repeat(3).reshape(-1, 3)
        tables = column(self.table_starts), column(self.block_table)
        last_visible = indices.copy() if self.illustrated else indices
        pictures = self._place_pictures(positions, last_visible) if self.illustrated else ()
        return column(self.tokens), positions, indices, last_visible, *tables, column(self.logit_rows), *pictures

    def _place_pictures(self, positions: NDArray[np.int32], last_visible: NDArray[np.int32]) -> Inputs:
        """Amend both arrays. Returns the rows that tiles replace and their embeddings, if there are any."""
        rows: list[int] = []
        embeddings = []
        for pictures, row, start, end in self.illustrated:
            shift = row - start
            positions[row : end + shift] = pictures.positions(start, end)
            for tile in pictures.within(start, end):
                assert tile.rows is not None
                first, last = max(start, tile.start), min(end, tile.end)
                rows += range(first + shift, last + shift)
                embeddings.append(tile.rows[first - tile.start : last - tile.start])
                if pictures.mutual:
                    last_visible[first + shift : last + shift] = tile.end - 1
        return (np.array(rows, np.int32), np.concatenate(embeddings)) if rows else ()


def _forward(decoder: Decoder, cache: KVCache, ops: Ops, *inputs: Rows) -> Rows:
    return decoder.forward(ops, Batch(*inputs), cache)


class Runner:
    """Owns a decoder's KV pool. Token and block ids must be in range: the engine checks them on entry."""

    def __init__(self, decoder: Decoder, backend: Backend, graphs: GraphCache, blocks: int, block_size: int) -> None:
        self._backend, self._graphs, self._block_size = backend, graphs, block_size
        device = backend if isinstance(backend, Accelerator) else None
        self._cache = backend.kv_cache(decoder.kv_shape, blocks + 1 if device else blocks, block_size)
        self._forward = partial(_forward, decoder, self._cache)
        self._longest_table = min(blocks, -(-decoder.context_length // block_size))
        self._device = device and DeviceSteps(device, graphs, self._forward, blocks, block_size, self._longest_table)
        self._limits = (STEP_TOKENS, PADDED_SIZES[-1]) if device else (REPLAY_TOKENS, REPLAY_LOGIT_ROWS)
        self.can_draw = device is not None

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        self._backend.copy_blocks(self._cache, copies)

    @overload
    def run(self, chunks: Sequence[Chunk]) -> Iterator[Row]: ...
    @overload
    def run(self, chunks: Sequence[Chunk], draws: Iterable[Draw | None]) -> Iterator[Row | Drawn]: ...
    def run(self, chunks: Sequence[Chunk], draws: Iterable[Draw | None] = ()) -> Iterator[Row | Drawn]:
        """Yield every wanted row of logits, in order, computing them on the way.

        A row may be written to, and is valid until the next is asked for. Only an exhausted
        iterator has computed all chunks. A runner that `can_draw` yields only the token for a row that has a draw.
        """
        replay, pending = _Replay(*self._limits), chain(draws, repeat(None))
        for chunk in chunks:
            done = 0
            while (done := replay.take(chunk, done, self._block_size)) < len(chunk.tokens):
                yield from self._replay(replay, pending)
                replay = _Replay(*self._limits)
        if replay.tokens:
            yield from self._replay(replay, pending)

    def _replay(self, replay: _Replay, draws: Iterator[Draw | None]) -> Iterable[Row | Drawn]:
        inputs = replay.inputs()
        if self._device:
            return self._device.run(inputs, [next(draws) for _ in replay.logit_rows])
        if len(inputs) < len(Batch._fields):
            return self._graphs.run(self._backend, self._forward, self._forward, inputs, self._largest)
        largest = partial(self._largest_with_pictures, inputs[-1].shape[1])
        return self._graphs.run(self._backend, (self._forward, "pictures"), self._forward, inputs, largest)

    def _largest_with_pictures(self, width: int) -> Inputs:
        return *self._largest(), np.empty(REPLAY_TOKENS, np.int32), np.empty((REPLAY_TOKENS, width), np.float32)

    def _largest(self) -> Inputs:
        empty = partial(np.empty, dtype=np.int32)
        column, table = empty(REPLAY_TOKENS), empty(REPLAY_TOKENS * self._longest_table)
        return column, empty((REPLAY_TOKENS, 3)), column, column, column, table, empty(REPLAY_LOGIT_ROWS)
