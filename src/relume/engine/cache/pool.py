"""Who uses which block of a cache group, and the one budget of bytes that all groups draw on."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from itertools import count, groupby
from typing import NamedTuple, Protocol
from weakref import proxy

import numpy as np
from numpy.typing import NDArray

from relume.engine.cache.checkpoints import Shelf
from relume.engine.cache.index import PrefixIndex


class Storage(Protocol):
    """The blocks' content, which is the runner's."""

    def copy(self, source: int, target: int) -> None: ...

    def content(self, block: int) -> NDArray[np.uint8]:
        """The block's own memory. Only for a back end that is `Exact`."""

    def give_back(self, blocks: range) -> None:
        """Return their memory to the system."""


class PoolSize(NamedTuple):
    block_bytes: int
    blocks: int
    retained: dict[Shelf, int]  # how many blocks the prefix cache may keep while no sequence uses them


class BlockPool:
    """A block is used (counted by reference), retained (on a shelf, for the prefix cache), spare, or without memory."""

    def __init__(self, size: PoolSize, storage: Storage, budget: "Budget") -> None:
        self.block_bytes, self.capacity, self._room = size.block_bytes, size.blocks, dict(size.retained)
        self.storage, self.index = storage, PrefixIndex()
        self._budget: Budget = proxy(budget)  # a cycle would keep the storage's memory after the engine has gone
        self._users: dict[int, int] = {}
        self._shelf_of: dict[int, Shelf] = {}  # where a block goes when its last user drops it
        self._shelves = {shelf: OrderedDict[int, int]() for shelf in Shelf}  # with the time of last use, oldest first
        # Heaps: taking the lowest keeps the memory in use together.
        self._spare: list[int] = []
        self._given_back: list[int] = []
        self._untouched = 0  # the first block that has never had memory
        budget.pools.append(self)

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def resident(self) -> int:
        return self._untouched - len(self._given_back)

    def widen(self, shelf: Shelf, blocks: int) -> None:
        """Give a shelf that has any room enough for so many blocks."""
        if self._room[shelf]:
            self._room[shelf] = max(self._room[shelf], blocks)

    def is_used(self, block: int) -> bool:
        return block in self._users

    def is_shared(self, block: int) -> bool:
        return self._users[block] > 1

    def can_allocate(self, evict: bool = True) -> bool:
        """With `evict`, at the cost of what is retained."""
        budget = self._budget
        if not (evict or self._spare):
            return self.resident < self.capacity and budget.resident + self.block_bytes <= budget.limit
        return budget.fits([(self, 1)])

    def allocate(self) -> int:
        """The caller has made sure that it fits."""
        while not self._spare and self.resident == self.capacity:
            self.evict_oldest()
        while not self._spare and self._budget.resident + self.block_bytes > self._budget.limit:
            self._budget.free_some()
        if self._spare or self._given_back:
            block = heappop(self._spare or self._given_back)
        else:
            block, self._untouched = self._untouched, self._untouched + 1
        self._users[block] = 1
        return block

    def hold(self, block: int) -> None:
        if block not in self._users:
            del self._shelves[self._shelf_of[block]][block]
        self._users[block] = self._users.get(block, 0) + 1

    def drop(self, block: int) -> None:
        self._users[block] -= 1
        if self._users[block]:
            return
        del self._users[block]
        if block in self._shelf_of and block in self.index:
            self._retain(block)
        else:
            self._free(block)

    def shelve(self, block: int, shelf: Shelf) -> None:
        """Have a used or retained block outlive its users, and count that as a use. It never moves down a shelf."""
        former = self._shelf_of.get(block, shelf)
        self._shelf_of[block] = max(former, shelf)
        if block not in self._users:
            del self._shelves[former][block]
            self._retain(block)

    def forget_content(self, block: int) -> None:
        """Take a block out of the prefix cache, so that it may be written to."""
        self._shelf_of.pop(block, None)
        if block in self.index:
            self.index.remove(block)

    def oldest(self) -> tuple[int, int] | None:
        """The least recently used of the retained blocks: the time of that use, and the block."""
        firsts = (next(iter(shelf.items())) for shelf in self._shelves.values() if shelf)
        return min(((time, block) for block, time in firsts), default=None)

    def evict_oldest(self) -> None:
        oldest = self.oldest()
        assert oldest
        self.evict(oldest[1])

    def evict(self, block: int) -> Shelf:
        """Make a retained block spare, and return the shelf that it was on."""
        shelf = self._shelf_of[block]
        del self._shelves[shelf][block]
        self._free(block)
        return shelf

    def give_back_spare(self) -> bool:
        """Returns whether there was any."""
        spare, self._spare = sorted(self._spare), []
        for run in _runs(spare):
            # Taking in the untouched blocks frees the last huge page whole, where it would be split.
            self.storage.give_back(range(run.start, self.capacity) if run.stop == self._untouched else run)
        for block in spare:
            heappush(self._given_back, block)
        return bool(spare)

    def _retain(self, block: int) -> None:
        shelf = self._shelf_of[block]
        retained = self._shelves[shelf]
        retained[block] = next(self._budget.clock)
        if len(retained) > self._room[shelf]:
            self.evict(next(iter(retained)))

    def _free(self, block: int) -> None:
        self.forget_content(block)
        heappush(self._spare, block)


class Budget:
    """The pools' resident blocks stay within `limit` bytes. What one pool gives back, another can use."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.pools: list[BlockPool] = []
        self.clock = count()

    @property
    def used(self) -> int:
        return sum(pool.used * pool.block_bytes for pool in self.pools)

    @property
    def resident(self) -> int:
        return sum(pool.resident * pool.block_bytes for pool in self.pools)

    def fits(self, needs: Iterable[tuple[BlockPool, int]]) -> bool:
        """Whether each pool can have that many more blocks in use, at the cost of all that is retained."""
        more = 0
        for pool, blocks in needs:
            if pool.used + blocks > pool.capacity:
                return False
            more += blocks * pool.block_bytes
        return not more or self.used + more <= self.limit

    def set_limit(self, limit: int) -> None:
        self.limit = limit
        while self.resident > max(limit, self.used):
            self.free_some()

    def free_some(self) -> None:
        """Give back a pool's spare blocks or, if there are none, make the oldest retained block spare."""
        if not any(pool.give_back_spare() for pool in self.pools):
            min(self.pools, key=lambda pool: pool.oldest() or (float("inf"),)).evict_oldest()


def _runs(blocks: list[int]) -> Iterator[range]:
    """The stretches of consecutive blocks in a sorted list."""
    for _, pairs in groupby(enumerate(blocks), key=lambda pair: pair[1] - pair[0]):
        run = [block for _, block in pairs]
        yield range(run[0], run[-1] + 1)
