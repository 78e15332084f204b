"""Runs a decoder with no engine: the test says which blocks each sequence has."""

from relume.backends.caches import StateGroup
from relume.engine.replay import Chunk
from relume.engine.runner import Runner


class PlainRunner(Runner):
    """All groups have the same block ids, and a sequence's state stays in the slot of its first block."""

    def __init__(self, decoder, backend, graphs, blocks, block_size):
        super().__init__(decoder, backend, graphs, [blocks] * len(decoder.cache_groups), block_size)

    def run(self, chunks):
        """A chunk's `tables` is one list of blocks."""
        return super().run([Chunk(each.tokens, each.start, self._tables(each), each.logit_rows) for each in chunks])

    def _tables(self, chunk):
        state = {chunk.start + len(chunk.tokens): chunk.tables[0]}
        return [state if isinstance(group, StateGroup) else chunk.tables for group in self.groups]
