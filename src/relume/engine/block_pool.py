"""Who uses which block of the KV cache. The keys and values themselves are the runner's."""

from collections import OrderedDict
from dataclasses import dataclass, field

from relume.engine.pictures import Pictures
from relume.engine.prefix_index import Content, PrefixIndex, chain


@dataclass(slots=True, eq=False)
class Strand:
    """One sequence of tokens, prompt included, and the blocks that hold the first `computed` of them."""

    tokens: list[int]
    # Item i stands for all before block i. Only strands with the same first item share; one with none is not indexed.
    digests: list[bytes]
    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    indexed: int = 0  # how many of its blocks the index has been offered
    pictures: Pictures | None = None

    def content(self, start: int, end: int) -> Content:
        """All that decides these tokens' keys and values, given what comes before them."""
        return self.pictures.content(self.tokens, start, end) if self.pictures else tuple(self.tokens[start:end])

    def forget_blocks(self) -> None:
        self.blocks, self.computed, self.indexed = [], 0, 0


class BlockPool:
    """Blocks are counted by reference, and copied before a write if they are shared or indexed.

    Up to `retain` indexed blocks outlive their users, or as many as the longest strand had if that is more.
    """

    def __init__(self, capacity: int, block_size: int, retain: int) -> None:
        self.capacity, self.block_size, self._retain = capacity, block_size, retain
        self._users: dict[int, int] = {}
        self._free: list[int] = []  # taken before untouched blocks, which are not yet resident
        self._touched = 0
        self._retained: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._index = PrefixIndex()
        self._promised: set[int] = set()  # indexed, but only computed by the step that is being planned
        self._copies: list[tuple[int, int]] = []

    @property
    def used(self) -> int:
        return len(self._users)

    def emptied(self) -> "BlockPool":
        return BlockPool(self.capacity, self.block_size, self._retain)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def match(self, strand: Strand, limit: int) -> None:
        """Give a strand with no blocks what the index has of its first `limit` tokens."""
        size = length = self.block_size
        while strand.digests and length == size:
            content = strand.content(strand.computed, min(strand.computed + size, limit))
            length, block = self._index.find(self._digest(strand, len(strand.blocks)), content)
            # Part of a block is used through a copy, and copies are made before the step computes anything.
            if not length or (length < size and block in self._promised):
                break
            self._hold(block)
            strand.blocks.append(block)
            strand.computed += length
        strand.indexed = strand.computed // size

    def reserve(self, strand: Strand, end: int) -> bool:
        """Make the strand's tokens from `computed` up to `end` writable, or change nothing and return false."""
        blocks, place = strand.blocks, strand.computed // self.block_size
        shared = place < len(blocks) and self._users[blocks[place]] > 1
        missing = max(0, self.blocks_for(end) - len(blocks))
        available = self.capacity - len(self._users)
        if missing + shared > available:
            return False
        if shared or (place < len(blocks) and blocks[place] in self._index):
            source = blocks[place]
            if available:
                blocks[place] = self._allocate()
                self._copies.append((source, blocks[place]))
                self._drop(source)
            else:
                self._index.remove(source)
        for _ in range(missing):
            blocks.append(self._allocate())
        return True

    def extend(self, strand: Strand, end: int) -> int:
        """After `reserve`, add what blocks there are for tokens up to `end`, and return how far they reach."""
        for _ in range(min(self.blocks_for(end) - len(strand.blocks), self.capacity - len(self._users))):
            strand.blocks.append(self._allocate())
        return min(end, len(strand.blocks) * self.block_size)

    def promise(self, strand: Strand, end: int) -> None:
        """Count the tokens up to `end` as computed, so that later chunks of the same step can share them."""
        strand.computed = end
        self._promised.update(self._index_full_blocks(strand))

    def take_copies(self) -> list[tuple[int, int]]:
        """End a step's planning, and return the (source, target) copies to make before it runs."""
        copies, self._copies = self._copies, []
        self._promised.clear()
        return copies

    def fork(self, strand: Strand) -> Strand:
        for block in strand.blocks:
            self._hold(block)
        lists = strand.tokens[:], strand.digests[:], strand.blocks[:]
        return Strand(*lists, strand.computed, strand.indexed, strand.pictures)

    def release(self, strand: Strand, keep: bool = True) -> None:
        """Take a strand's blocks back. With `keep`, all that it computed is offered to the index first."""
        if keep and self._retain and strand.digests:
            self._retain = max(self._retain, len(strand.blocks))
            self._index_full_blocks(strand)
            if strand.computed % self.block_size:
                self._offer(strand, strand.indexed)
        for block in reversed(strand.blocks):  # a tail is of no use without its head, so it is evicted first
            self._drop(block)
        strand.forget_blocks()

    def _index_full_blocks(self, strand: Strand) -> list[int]:
        first, end = strand.indexed, strand.computed // self.block_size
        if not strand.digests or first == end:
            return []
        for place in range(first, end):
            self._offer(strand, place)
        strand.indexed = end
        return strand.blocks[first:end]

    def _offer(self, strand: Strand, place: int) -> None:
        start = place * self.block_size
        content = strand.content(start, min(start + self.block_size, strand.computed))
        self._index.add(self._digest(strand, place), content, strand.blocks[place])

    def _digest(self, strand: Strand, place: int) -> bytes:
        digests = strand.digests
        while len(digests) <= place:
            end = len(digests) * self.block_size
            digests.append(chain(digests[-1], strand.content(end - self.block_size, end)))
        return digests[place]

    def _hold(self, block: int) -> None:
        self._retained.pop(block, None)
        self._users[block] = self._users.get(block, 0) + 1

    def _drop(self, block: int) -> None:
        self._users[block] -= 1
        if self._users[block]:
            return
        del self._users[block]
        if block not in self._index:
            self._free.append(block)
            return
        self._retained[block] = None
        if len(self._retained) > self._retain:
            self._free.append(self._evict())

    def _allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self._touched < self.capacity:
            block = self._touched
            self._touched += 1
        else:
            block = self._evict()
        self._users[block] = 1
        return block

    def _evict(self) -> int:
        block, _ = self._retained.popitem(last=False)
        self._index.remove(block)
        return block
