"""Runs a decoder with no engine: the test says which blocks each sequence has."""

from collections import defaultdict
from dataclasses import replace

from relume.backends.caches import StateGroup
from relume.engine.runner import Runner


class PlainRunner(Runner):
    """All groups have the same block ids, and a sequence's state stays in the slot of its first block."""

    def __init__(self, decoder, backend, graphs, blocks, block_size):
        super().__init__(decoder, backend, graphs, [blocks] * len(decoder.cache_groups), block_size)
        self._tokens = defaultdict(dict)

    def run(self, chunks):
        """A chunk's `tables` is one list of blocks."""
        return super().run([replace(each, tables=self._tables(each), before=self._before(each)) for each in chunks])

    def _before(self, chunk):
        """A token that no chunk has brought counts as 0."""
        known = self._tokens[chunk.tables[0]]
        known.update(enumerate(chunk.tokens, chunk.start))
        return [known.get(index, 0) for index in range(chunk.start)]

    def _tables(self, chunk):
        state = {chunk.start + len(chunk.tokens): chunk.tables[0]}
        return [state if isinstance(group, StateGroup) else chunk.tables for group in self.groups]
