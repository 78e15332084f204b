"""Attention layers with sinks, latents or a selection: their inputs, their ops, and the same in NumPy."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from relume.backends.caches import KVGroup
from relume.backends.ops import Attention, Batch, LayerCache, Selection

INDEX_HEADS, INDEX_SIZE, NOTE_SIZE = 2, 18, 21


@dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    head_size: int
    window: int = 0
    latent_size: int = 0
    sinks: tuple[float, ...] = ()
    group_size: int = 0  # 0 is dense
    groups: int = 0
    precision: str = "f16"

    @property
    def widths(self):
        """Of a token's query, key, value, query for the selection, and note."""
        keys = self.kv_heads * self.head_size
        return [self.heads * self.head_size, keys, keys, INDEX_HEADS * INDEX_SIZE, INDEX_SIZE]

    @property
    def group(self):
        notes = NOTE_SIZE if self.group_size else 0
        return KVGroup(2, self.kv_heads, self.head_size, self.window, self.precision, self.latent_size, notes)

    def tokens(self, rng, length):
        """F16 and int16 hold them exactly. The selection's are small integers, so that its scores often tie."""
        attended = np.round(rng.standard_normal((length, sum(self.widths[:3]))) * 128) / 128
        return np.hstack([attended, rng.integers(-1, 2, (length, sum(self.widths[3:])))]).astype(np.float32)

    def run(self, backend, sequences, steps, block_size=16, execute=None):
        sinks = backend.vector(np.float32(self.sinks)) if self.sinks else None

        def forward(ops, x, batch, cache):
            (q, k, v, queries, notes), selection = ops.split(x, self.widths), None
            ops.store_kv(k, v, batch, cache)
            if self.group_size:
                ops.store_notes(notes, batch, cache, self.group_size)
                selection = Selection(queries, INDEX_SIZE, self.group_size, self.groups, len(sequences[0]))
            return ops.attend(q, Attention(self.head_size, 0.25, self.window), batch, cache, sinks, selection)

        return run_in_steps(backend, self.group, forward, sequences, steps, block_size, execute)

    def expected(self, tokens):
        *qkv, queries, notes = np.split(tokens.astype(np.float64), np.cumsum(self.widths)[:-1], axis=1)
        q, k, v = (x.reshape(len(x), -1, self.head_size).swapaxes(0, 1) for x in qkv)
        k, v = (x.repeat(self.heads // self.kv_heads, axis=0) for x in (k, v))
        behind = np.arange(len(tokens))[:, None] - np.arange(len(tokens))
        seen = (behind >= 0) & (behind < (self.window or np.inf))
        if self.group_size:
            seen &= self._selected(queries, notes)
        weights = np.exp(q @ k.swapaxes(1, 2) * 0.25) * seen
        totals = weights.sum(2, keepdims=True) + np.exp(self.sinks or [-np.inf])[:, None, None]
        values = k[..., : self.latent_size] if self.latent_size else v
        return (weights / totals @ values).swapaxes(0, 1).reshape(len(tokens), -1)

    def _selected(self, queries, notes):
        size, selected = self.group_size, np.zeros((len(notes), len(notes)), bool)
        scores = (queries.reshape(-1, INDEX_HEADS, INDEX_SIZE) @ notes[size - 1 :: size].T).clip(0).sum(1)
        for row, own in enumerate(scores):
            whole = (row + 1) // size
            for group in [*np.argsort(-own[:whole], kind="stable")[: self.groups], whole]:
                selected[row, group * size : (group + 1) * size] = True
        return selected


LAYERS = {
    "sinks": Layer(4, 2, 16, sinks=(3.0, -2.0, 0.5, 6.0)),
    "sinks in a window": Layer(2, 1, 20, window=37, sinks=(120.0, 2.0)),
    "latent": Layer(3, 1, 48, latent_size=32),
    "latent of an odd size": Layer(2, 1, 27, latent_size=19),
    "sparse": Layer(4, 2, 16, group_size=4, groups=9),
    "sparse, one odd group": Layer(2, 1, 20, group_size=7, groups=1),
    "sparse, single tokens": Layer(1, 1, 16, group_size=1, groups=3),
}


def steps_between(*cuts):
    """For the first sequence alone."""
    return [[(0, begin, end)] for begin, end in pairwise(cuts)]


def with_a_neighbour(steps):
    """Each step also has a token of the second sequence."""
    return [[(1, index, index + 1), *step] for index, step in enumerate(steps)]


def run_in_steps(backend, group, forward, sequences, steps, block_size, execute=None):
    """The first and longest sequence's results. Each step lists (sequence, begin, end). The cache starts as NaN."""
    needed = -(-len(sequences[0]) // block_size)
    tables = np.random.default_rng(1).permutation(len(sequences) * needed).astype(np.int32)
    storage = backend.cache(group, len(tables), block_size)
    if hasattr(storage, "slots"):
        storage.slots.fill_(np.nan)
        storage.notes.fill_(np.nan)
    else:
        storage.blocks.fill(0xFF)

    def step(ops, x, indices, logit_rows, starts, table):
        batch = Batch(indices, indices, indices, indices, logit_rows, starts, [table])
        return forward(ops, x, batch, LayerCache(storage, 1, table))

    results = []
    for chunks in steps:
        x = np.concatenate([sequences[s][begin:end] for s, begin, end in chunks])
        indices = np.concatenate([np.arange(begin, end, dtype=np.int32) for _, begin, end in chunks])
        starts = np.concatenate([np.full(end - begin, s * needed, np.int32) for s, begin, end in chunks])
        last_rows = np.cumsum([end - begin for _, begin, end in chunks], dtype=np.int32) - 1
        results.append((execute or backend.run)(step, [x, indices, last_rows, starts, tables])[starts == 0])
    return np.concatenate(results)


def notes_read_back(backend, notes, steps, back, execute=None):
    """Each token stores all of its note, and every third one then doubles the first five values."""

    def forward(ops, x, batch, cache):
        ops.store_notes(x, batch, cache)
        ops.store_notes(ops.scale(ops.split(x, [5, NOTE_SIZE - 5])[0], 2), batch, cache, every=3)
        return ops.read_notes(batch, cache, back)

    group = KVGroup(2, 1, 16, note_size=NOTE_SIZE)
    return run_in_steps(backend, group, forward, [notes, -notes], with_a_neighbour(steps), 5, execute)
