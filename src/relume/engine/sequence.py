"""A sequence of tokens, and where the cache has what was computed of it."""

from dataclasses import dataclass, field, replace
from typing import Any

from relume.engine.adapters import Blend
from relume.engine.cache.checkpoints import Checkpoints
from relume.engine.cache.index import Content, chain, first_digest
from relume.engine.pictures import Pictures


@dataclass(slots=True, eq=False)
class Sequence:
    """The prompt and what has been generated. The cache holds the first `computed` tokens."""

    tokens: list[int]
    # Item i stands for all before block i. Only sequences with the same first item share; one with none is not indexed.
    digests: list[bytes]
    checkpoints: Checkpoints | None = None
    pictures: Pictures | None = None
    tables: list[Any] = field(default_factory=list)  # one for each cache group, once the sequence has a place
    computed: int = 0
    published: int = 0  # how many of its tokens the prefix cache has been told of
    blend: Blend = ()

    @property
    def debt(self) -> int:
        return len(self.tokens) - self.computed

    def key(self, place: int, end: int, block_size: int) -> tuple[bytes, Content]:
        """What the block at `place` is indexed by, if it holds no token from `end` on."""
        while len(self.digests) <= place:
            start = (len(self.digests) - 1) * block_size
            self.digests.append(chain(self.digests[-1], self._content(start, start + block_size)))
        return self.digests[place], self._content(place * block_size, min(end, (place + 1) * block_size))

    def root(self, salt: str) -> bytes:
        """Its first digest under this salt. Adapters count by their content, so it holds in another process too."""
        return first_digest(salt, [(adapter.digest, strength) for adapter, strength in self.blend])

    def copy(self) -> "Sequence":
        tables = [table.copy() for table in self.tables]
        return replace(self, tokens=self.tokens[:], digests=self.digests[:], tables=tables)

    def forget_tables(self) -> None:
        """The tables themselves stay as they are, since the step that is running may still need them."""
        self.tables, self.computed, self.published = [], 0, 0

    def _content(self, start: int, end: int) -> Content:
        """All that decides what these tokens leave in the cache, given what comes before them."""
        return self.pictures.content(self.tokens, start, end) if self.pictures else tuple(self.tokens[start:end])
