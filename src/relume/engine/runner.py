"""Runs a step's chunks through the decoder, in replays of bounded size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat
from typing import overload

import numpy as np
from numpy.typing import NDArray

from relume.backends.backend import Accelerator, Backend, Draw, Drawn, Inputs
from relume.backends.ops import Batch, Cache, Ops, Rows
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

    def batch(self, groups: int) -> Batch:
        column = partial(np.array, dtype=np.int32)
        indices = column(self.cache_indices)
        positions = indices.repeat(3).reshape(-1, 3)
        last_visible = indices.copy() if self.illustrated else indices
        picture_rows, pictures = self._place_pictures(positions, last_visible)
        return Batch(
            tokens=column(self.tokens),
            positions=positions,
            cache_indices=indices,
            last_visible=last_visible,
            logit_rows=column(self.logit_rows),
            table_starts=column(self.table_starts),
            tables=[column(self.block_table)] * groups,
            picture_rows=picture_rows,
            pictures=pictures,
        )

    def _place_pictures(self, positions: NDArray[np.int32], last_visible: NDArray[np.int32]) -> tuple[Rows, Rows]:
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
        return (np.array(rows, np.int32), np.concatenate(embeddings)) if rows else (None, None)


def _forward(decoder: Decoder, caches: Sequence[Cache], present: Sequence[str], ops: Ops, *inputs: Rows) -> Rows:
    return decoder.forward(ops, Batch.unflatten(present, inputs), caches)


class Runner:
    """Owns a decoder's KV pool. Token and block ids must be in range: the engine checks them on entry."""

    def __init__(self, decoder: Decoder, backend: Backend, graphs: GraphCache, blocks: int, block_size: int) -> None:
        self._backend, self._graphs, self._block_size = backend, graphs, block_size
        device = backend if isinstance(backend, Accelerator) else None
        stored = blocks + 1 if device else blocks
        self._caches = [backend.cache(group, stored, block_size) for group in decoder.cache_groups]
        self._forward = partial(_forward, decoder, self._caches)
        self._longest_table = min(blocks, -(-decoder.context_length // block_size))
        self._device = device and DeviceSteps(device, graphs, self._forward, blocks, block_size, self._longest_table)
        self._limits = (STEP_TOKENS, PADDED_SIZES[-1]) if device else (REPLAY_TOKENS, REPLAY_LOGIT_ROWS)
        self.can_draw = device is not None

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        for cache in self._caches:
            self._backend.copy_blocks(cache, copies)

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
        batch = replay.batch(len(self._caches))
        if self._device:
            return self._device.run(batch, [next(draws) for _ in replay.logit_rows])
        present = batch.present()
        key, forward = (self._forward, present), partial(self._forward, present)
        return self._graphs.run(self._backend, key, forward, batch.flatten(), partial(self._largest, batch))

    def _largest(self, like: Batch) -> Inputs:
        """The inputs of the largest batch that has the same fields."""
        empty = partial(np.empty, dtype=np.int32)
        column = empty(REPLAY_TOKENS)
        largest = Batch(
            tokens=column,
            positions=empty((REPLAY_TOKENS, 3)),
            cache_indices=column,
            last_visible=column,
            logit_rows=empty(REPLAY_LOGIT_ROWS),
            table_starts=column,
            tables=[empty(REPLAY_TOKENS * self._longest_table)] * len(like.tables),
        )
        if like.pictures is not None:
            pictures = np.empty((REPLAY_TOKENS, like.pictures.shape[1]), np.float32)
            largest = largest._replace(picture_rows=column, pictures=pictures)
        return largest.flatten()
