"""How a sequence uses the blocks of each kind of cache group."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from relume.engine.cache.checkpoints import Shelf
from relume.engine.cache.index import Content
from relume.engine.cache.pool import BlockPool
from relume.engine.sequence import Sequence

NO_BLOCK = -1


class Hit(NamedTuple):
    length: int
    table: Any


class GroupManager(ABC):
    """Looks after `sequence.tables[number]`, for every sequence."""

    keeps_all = False  # whether it has blocks for all of a sequence's tokens, and so needs no checkpoints

    def __init__(self, number: int, pool: BlockPool, block_size: int) -> None:
        self.pool, self.number, self._block_size = pool, number, block_size

    @abstractmethod
    def blocks_in(self, table: Any) -> Iterable[int]:
        """Those of least use to the prefix cache first."""

    @abstractmethod
    def fewest_blocks(self, tokens: int) -> int:
        """That a sequence of this length can be computed with."""

    @abstractmethod
    def places_needed(self, blocks: int) -> range:
        """Those of the blocks that it takes to resume after so many full ones."""

    @abstractmethod
    def find(self, sequence: Sequence, limit: int) -> Hit:
        """The longest beginning, of up to `limit` tokens, that the prefix cache can resume from."""

    @abstractmethod
    def missing(self, sequence: Sequence, end: int) -> int:
        """How many more blocks `reserve` puts in use."""

    @abstractmethod
    def reserve(self, sequence: Sequence, end: int) -> None:
        """Get what computing up to `end` cannot do without."""

    @abstractmethod
    def prepare(self, sequence: Sequence, end: int) -> None:
        """Make the table ready for that, once all groups have reserved."""

    @abstractmethod
    def extend(self, sequence: Sequence, end: int, evict: bool) -> int:
        """Get what there is for drafts from `computed` up to `end`, and return how far that reaches.

        Only with `evict` may that cost the prefix cache anything.
        """

    @abstractmethod
    def publish(self, sequence: Sequence, ending: bool) -> None:
        """Index what lies between `published` and `computed`. If it is `ending`, nothing more will be written."""

    @abstractmethod
    def keep(self, sequence: Sequence, position: int, shelf: Shelf) -> None:
        """Have the prefix cache keep what it takes to resume at `position`, as far as that still exists."""

    @abstractmethod
    def trim(self, sequence: Sequence) -> None:
        """Between steps, drop what is not needed to go on from `computed`."""


class KVManager(GroupManager):
    """A table lists the blocks from the first token on, with `NO_BLOCK` for those behind the window.

    A block that is shared or indexed is copied before it is written to.
    """

    def __init__(self, number: int, pool: BlockPool, block_size: int, window: int) -> None:
        super().__init__(number, pool, block_size)
        self._window, self.keeps_all = window, not window
        self.promised: set[int] = set()  # indexed, but only computed by the step that is being planned

    def blocks_in(self, table: list[int]) -> Iterable[int]:
        return [block for block in reversed(table) if block != NO_BLOCK]  # a tail is of no use without its head

    def fewest_blocks(self, tokens: int) -> int:
        return self._places(min(tokens, self._window or tokens))

    def places_needed(self, blocks: int) -> range:
        return range(self._first_needed(blocks * self._block_size), blocks)

    def find(self, sequence: Sequence, limit: int) -> Hit:
        size, blocks, best = self._block_size, [], 0
        unbroken_from = 0  # the place from which on all blocks were found whole
        for place in range(self._places(limit)):
            if unbroken_from > self._first_needed(limit):
                break
            length, block = self.pool.index.find(*sequence.key(place, limit, size))
            blocks.append(block)
            # Part of a block is used through a copy, and that is made before the step computes anything.
            usable = length == size or (length and block not in self.promised)
            if usable and unbroken_from <= self._first_needed(place * size + length):
                best = place * size + length
            if length < size:
                unbroken_from = place + 1
        first = self._first_needed(best)
        return Hit(best, [NO_BLOCK] * first + blocks[first : self._places(best)])

    def missing(self, sequence: Sequence, end: int) -> int:
        table, place = sequence.tables[self.number], sequence.computed // self._block_size
        shared = place < len(table) and self.pool.is_shared(table[place])
        return shared + max(0, self._wanted(sequence, end) - len(table))

    def reserve(self, sequence: Sequence, end: int) -> None:
        pool, table, place = self.pool, sequence.tables[self.number], sequence.computed // self._block_size
        if place < len(table) and (pool.is_shared(source := table[place]) or source in pool.index):
            if pool.can_allocate():
                table[place] = pool.allocate()
                pool.storage.copy(source, table[place])
                pool.drop(source)
            else:
                pool.forget_content(source)
        for _ in range(len(table), self._wanted(sequence, end)):
            table.append(pool.allocate())

    def prepare(self, sequence: Sequence, end: int) -> None:
        filled = slice(sequence.computed // self._block_size, end // self._block_size)
        self.promised.update(sequence.tables[self.number][filled])

    def extend(self, sequence: Sequence, end: int, evict: bool) -> int:
        table = sequence.tables[self.number]
        while len(table) < self._places(end) and self.pool.can_allocate(evict):
            table.append(self.pool.allocate())
        return min(end, len(table) * self._block_size)

    def publish(self, sequence: Sequence, ending: bool) -> None:
        pool, table, size = self.pool, sequence.tables[self.number], self._block_size
        end = self._places(sequence.computed) if ending else sequence.computed // size
        for place in range(sequence.published // size, end):
            if table[place] != NO_BLOCK and table[place] not in pool.index:
                self._offer(table[place], *sequence.key(place, sequence.computed, size))
        if ending and not self._window:
            pool.widen(Shelf.LASTING, len(table))  # or a long chat would lose its end at every turn

    def keep(self, sequence: Sequence, position: int, shelf: Shelf) -> None:
        if not self._window:
            return  # all of its blocks are kept
        table = sequence.tables[self.number]
        for place in reversed(range(self._first_needed(position), self._places(position))):
            prefix, content = sequence.key(place, position, self._block_size)
            length, indexed = self.pool.index.find(prefix, content)
            if length == len(content):
                self.pool.shelve(indexed, shelf)
            elif table[place] != NO_BLOCK:
                self.pool.shelve(table[place], shelf)  # it is indexed when it is full

    def trim(self, sequence: Sequence) -> None:
        table, place = sequence.tables[self.number], self._first_needed(sequence.computed) - 1
        while len(table) > self._places(len(sequence.tokens)):  # for drafts that were wrong
            self.pool.drop(table.pop())
        while place >= 0 and table[place] != NO_BLOCK:
            self.pool.drop(table[place])
            table[place] = NO_BLOCK
            place -= 1

    def _offer(self, block: int, prefix: bytes, content: Content) -> None:
        pool = self.pool
        length, twin = pool.index.find(prefix, content)
        if length == len(content):
            # A hit that another group cut short computes blocks again. Of two equal ones, that in use should stay.
            if length < self._block_size or pool.is_used(twin):
                return
            pool.shelve(block, pool.evict(twin))
        pool.index.add(prefix, content, block)
        if not self._window:
            pool.shelve(block, Shelf.LASTING)

    def _wanted(self, sequence: Sequence, end: int) -> int:
        """Full attention reserves for all known tokens, so that a prompt that starts can finish."""
        return self._places(end if self._window else len(sequence.tokens))

    def _first_needed(self, position: int) -> int:
        """The place of the first block that the token at `position` sees."""
        return max(0, position - self._window + 1) // self._block_size if self._window else 0

    def _places(self, tokens: int) -> int:
        return -(-tokens // self._block_size)


class StateManager(GroupManager):
    """A table maps a position to the slot with the state after that many tokens.

    Between steps it has one entry. In a step, a token reads the first slot at or after its own position and writes
    the first one after it. So the state is updated in place, and moves on to a new slot only to leave a snapshot.

    From {100: A}, the tokens up to 200 run with {200: A}, or with {128: A, 200: B} to leave a snapshot at 128.
    If others need A as it is, they run with {100: A, 200: B}.
    """

    def blocks_in(self, table: dict[int, int]) -> Iterable[int]:
        return table.values()

    def fewest_blocks(self, tokens: int) -> int:
        return 1

    def places_needed(self, blocks: int) -> range:
        return range(blocks - 1, blocks)

    def find(self, sequence: Sequence, limit: int) -> Hit:
        size = self._block_size
        for place in range((limit - 1) // size, -1, -1):
            length, slot = self.pool.index.find_whole(*sequence.key(place, limit, size))
            if length:
                return Hit(place * size + length, {place * size + length: slot})
        return Hit(0, {})

    def missing(self, sequence: Sequence, end: int) -> int:
        table, start = sequence.tables[self.number], sequence.computed
        if end == start or end in table:
            return 0
        return int(start not in table or self.pool.is_shared(table[start]))

    def reserve(self, sequence: Sequence, end: int) -> None:
        if self.missing(sequence, end):
            sequence.tables[self.number][end] = self.pool.allocate()

    def prepare(self, sequence: Sequence, end: int) -> None:
        """Snapshots take only what is left over: a checkpoint is skipped if there is no slot for it."""
        pool, table, start = self.pool, sequence.tables[self.number], sequence.computed
        if end in table:  # reserved, since the state is new or shared
            slot = table.pop(end)
        elif table[start] in pool.index and pool.can_allocate():  # a snapshot, which should stay
            slot = pool.allocate()
        else:  # in place
            pool.forget_content(slot := table.pop(start))
        for position, _ in sequence.checkpoints.between(start, end - 1) if sequence.checkpoints else ():
            if self._snapshot(sequence, position) is None and pool.can_allocate():
                table[position] = slot
                slot = pool.allocate()
        table[end] = slot

    def extend(self, sequence: Sequence, end: int, evict: bool) -> int:
        """Each draft gets a slot, so that the sequence can go on from whichever is accepted last."""
        table, reach = sequence.tables[self.number], sequence.computed
        while reach < end and self.pool.can_allocate(evict):
            reach += 1
            table[reach] = self.pool.allocate()
        return reach

    def publish(self, sequence: Sequence, ending: bool) -> None:
        pass  # a state is indexed only where it is kept

    def keep(self, sequence: Sequence, position: int, shelf: Shelf) -> None:
        slot, table = self._snapshot(sequence, position), sequence.tables[self.number]
        if slot is None and position in table:
            self.pool.index.add(*self._key(sequence, position), slot := table[position])
        if slot is not None:
            self.pool.shelve(slot, shelf)

    def trim(self, sequence: Sequence) -> None:
        table = sequence.tables[self.number]
        for position in sorted(table.keys() - {sequence.computed}):
            self.pool.drop(table.pop(position))

    def _snapshot(self, sequence: Sequence, position: int) -> int | None:
        prefix, content = self._key(sequence, position)
        length, slot = self.pool.index.find_whole(prefix, content)
        return slot if length == len(content) else None

    def _key(self, sequence: Sequence, position: int) -> tuple[bytes, Content]:
        return sequence.key((position - 1) // self._block_size, position, self._block_size)
