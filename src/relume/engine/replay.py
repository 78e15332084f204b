"""From chunks of sequences to the flat batch of one replay."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from relume.backends.adapters import ADAPTER_SLOTS
from relume.backends.caches import CacheGroup, StateGroup
from relume.backends.ops import LONGEST_NGRAM, Batch, Rows
from relume.engine.adapters import Blend, FittedAdapter
from relume.engine.pictures import Pictures
from relume.models.decoder import NgramLookUp

FRESH_STATE = -1


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence, to be computed in this step."""

    tokens: Sequence[int]
    start: int  # the cache index of the first token
    tables: Sequence[Any]  # one for each cache group, as `cache/groups.py` describes them
    logit_rows: int  # how many of the last tokens need logits
    pictures: Pictures | None = None  # the tiles among these tokens must have their rows
    before: Sequence[int] = ()  # the tokens that an n-gram may reach back to, in order
    blend: Blend = ()


class Replay:
    """The part of a step that one pass computes."""

    def __init__(
        self,
        groups: Sequence[CacheGroup],
        block_size: int,
        most_tokens: int,
        most_logit_rows: int,
        look_up_ngrams: NgramLookUp | None = None,
    ) -> None:
        self.most_tokens, self._most_logit_rows, self._block_size = most_tokens, most_logit_rows, block_size
        self.tokens: list[int] = []
        self.logit_rows: list[int] = []
        self._cache_indices: list[int] = []
        self._table_starts: list[int] = []
        self._table_length = 0  # of each KV group's
        self._tables: list[list[Any]] = [[] for _ in groups]
        self._written = {number: set[int]() for number, group in enumerate(groups) if isinstance(group, StateGroup)}
        # Of chunks with pictures: the first row, and the cache indices from and up to which it goes.
        self._illustrated: list[tuple[Pictures, int, int, int]] = []
        self._look_up_ngrams = look_up_ngrams
        self._latest_tokens: list[NDArray[np.int64]] = []
        self.adapters: list[FittedAdapter] = []  # by slot; sorted, so that no neighbour reorders a sum
        self._blends: list[tuple[slice, Blend]] = []  # with their rows

    def take(self, chunk: Chunk, done: int) -> int:
        """Add what fits of `chunk` after its first `done` tokens, and return how far that gets."""
        first_wanted = max(done, len(chunk.tokens) - chunk.logit_rows)
        end = self._reach(chunk, done, first_wanted)
        if end > done:
            if chunk.pictures:
                self._illustrated.append((chunk.pictures, len(self.tokens), chunk.start + done, chunk.start + end))
            if chunk.blend:
                self.adapters = self._adapters_with(chunk.blend)
                self._blends.append((slice(len(self.tokens), len(self.tokens) + end - done), chunk.blend))
            shift = len(self.tokens) - done
            self.logit_rows += range(first_wanted + shift, end + shift)
            self.tokens += chunk.tokens[done:end]
            self._add_to_tables(chunk, range(chunk.start + done, chunk.start + end))
            if self._look_up_ngrams:
                self._latest_tokens.append(_latest_tokens(chunk)[done:end])
        return end

    def batch(self) -> Batch:
        column = partial(np.array, dtype=np.int32)
        indices = column(self._cache_indices)
        positions = indices.repeat(3).reshape(-1, 3)
        last_visible = indices.copy() if self._illustrated else indices
        picture_rows, pictures = self._place_pictures(positions, last_visible)
        tokens = column(self.tokens)
        if picture_rows is not None:
            tokens[picture_rows] = 0  # the padding token, whose per-layer embeddings a picture gets
        return Batch(
            tokens=tokens,
            positions=positions,
            cache_indices=indices,
            last_visible=last_visible,
            logit_rows=column(self.logit_rows),
            table_starts=column(self._table_starts),
            tables=[column(table) for table in self._tables],
            picture_rows=picture_rows,
            pictures=pictures,
            ngrams=self._look_up_ngrams(np.concatenate(self._latest_tokens)) if self._look_up_ngrams else None,
            strengths=self._strengths() if self.adapters else None,
        )

    def _adapters_with(self, blend: Blend) -> list[FittedAdapter]:
        return sorted({*self.adapters, *(adapter for adapter, _ in blend)}, key=lambda adapter: adapter.digest)

    def _strengths(self) -> NDArray[np.float32]:
        strengths = np.zeros((len(self.tokens), ADAPTER_SLOTS), np.float32)
        for rows, blend in self._blends:
            for adapter, strength in blend:
                strengths[rows, self.adapters.index(adapter)] = strength
        return strengths

    def _reach(self, chunk: Chunk, done: int, first_wanted: int) -> int:
        if chunk.blend and len(self._adapters_with(chunk.blend)) > ADAPTER_SLOTS:
            return done
        for number, written in self._written.items():
            # The sequences of a pass run side by side, so a snapshot that one of them makes must wait for the next.
            if chunk.tables[number].get(chunk.start + done) in written:
                return done
        end = min(
            len(chunk.tokens),
            done + self.most_tokens - len(self.tokens),
            first_wanted + self._most_logit_rows - len(self.logit_rows),
        )
        if not (chunk.pictures and (tile := chunk.pictures.split_by(chunk.start + end))):
            return end
        if self.tokens or tile.start > chunk.start + done:
            return max(done, tile.start - chunk.start)
        # Tokens that see each other and fill more than a whole replay get a larger one.
        end = min(len(chunk.tokens), tile.end - chunk.start)
        self.most_tokens = 1 << (end - done - 1).bit_length()
        return end

    def _add_to_tables(self, chunk: Chunk, indices: range) -> None:
        blocks = -(-indices.stop // self._block_size)
        self._cache_indices += indices
        self._table_starts += [self._table_length] * len(indices)
        self._table_length += blocks
        for number, (table, own) in enumerate(zip(self._tables, chunk.tables, strict=False)):
            if number in self._written:
                slots = _slots(own, indices)
                table += slots
                self._written[number].update(target for _, target in slots)
            else:
                table += own[:blocks]

    def _place_pictures(self, positions: NDArray[np.int32], last_visible: NDArray[np.int32]) -> tuple[Rows, Rows]:
        """Amend both arrays. Returns the rows that tiles replace and their embeddings, if there are any."""
        rows: list[int] = []
        embeddings = []
        for pictures, row, start, end in self._illustrated:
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


def _latest_tokens(chunk: Chunk) -> NDArray[np.int64]:
    """For each token: itself and then those before it, or -1 before its sequence's first."""
    reach = LONGEST_NGRAM - 1
    assert len(chunk.before) >= min(chunk.start, reach)
    tokens = np.array([-1] * reach + [*chunk.before, *chunk.tokens], np.int64)[-reach - len(chunk.tokens) :]
    return sliding_window_view(tokens, LONGEST_NGRAM)[:, ::-1]


def _slots(table: dict[int, int], indices: range) -> list[tuple[int, int]]:
    """For each token, the slot with the state before it and the slot for the state after it."""
    positions = sorted(table)

    def slot_at(position: int) -> int:
        return table[positions[bisect_left(positions, position)]] if position else FRESH_STATE

    return [(slot_at(index), slot_at(index + 1)) for index in indices]
