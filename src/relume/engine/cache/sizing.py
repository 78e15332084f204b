"""How many bytes the cache gets, how many blocks each group, and how much of that the prefix cache may keep."""

from collections.abc import Callable
from typing import NamedTuple

from relume.backends.caches import CacheGroup, KVGroup, StateGroup
from relume.engine.cache.checkpoints import CLOSE_INTERVAL, CheckpointPlanner, Shelf
from relume.engine.cache.pool import PoolSize
from relume.types.errors import ConfigError
from relume.types.scheduler_config import SchedulerConfig

GIB = 2**30
_DEVICE_SHARE = 0.9  # of a device's free memory...
_STEP_BYTES = 2 * GIB  # ...less this much, for activations, graphs and a vision tower
_TYPICAL_TOKENS, _TYPICAL_STATES = 8192, 4  # of a sequence: they set the shares of groups that cannot trade memory


class _Room(NamedTuple):
    """How many checkpoints a shelf holds."""

    share: float  # of the budget, or twice that if the user has set the memory aside
    fewest: int
    most: int


_ROOMS = {Shelf.PASSING: _Room(1 / 8, 2, 128), Shelf.EARLIER: _Room(1 / 32, 2, 16), Shelf.LASTING: _Room(1 / 8, 8, 112)}
_MOST_CHECKPOINTS = sum(room.most for room in _ROOMS.values())


class Memory(NamedTuple):
    """Where the cache goes."""

    total: int | None  # a set size above this is refused. None on a device, which refuses for itself
    left: int  # for a cache with no set size
    reservable: int | None  # the most that all groups can reserve together, if there is such a limit

    @property
    def on_device(self) -> bool:
        return self.total is None

    @classmethod
    def of_device(cls, free: int) -> "Memory":
        usable = max(int(free * _DEVICE_SHARE) - _STEP_BYTES, free // 4)
        return cls(None, usable, usable)


class CacheSize(NamedTuple):
    limit: int  # bytes, for all groups together
    pools: list[PoolSize]
    checkpoints: CheckpointPlanner | None  # None if every group can be resumed at any token


class CacheSizer(NamedTuple):
    config: SchedulerConfig
    groups: list[CacheGroup]
    block_bytes: list[int]  # of each group
    context_length: int
    step_tokens: int  # and so the most sequences that run at once
    memory: Memory

    def choose(self) -> CacheSize:
        limit, blocks = self._given_blocks() if self.config.num_kv_blocks else self._given_bytes()
        limit = min(limit, self._bytes(blocks))
        if self.memory.total is not None and limit > self.memory.total:
            raise ConfigError(
                f"a KV cache of {limit / GIB:.1f} GiB is more than this machine's {self.memory.total / GIB:.1f} GiB "
                f"of memory; lower {'num_kv_blocks' if self.config.num_kv_blocks else 'cache_size (--kv-cache-size)'}"
            )
        planner = self._planner(limit, blocks)
        pools = [
            PoolSize(size, count, self._retained(group, count, planner))
            for group, size, count in zip(self.groups, self.block_bytes, blocks, strict=True)
        ]
        return CacheSize(limit, pools, planner)

    def _given_blocks(self) -> tuple[int, list[int]]:
        """`num_kv_blocks` holds for each group of attention layers. States get what memory is left."""
        blocks = [0 if _is_state(group) else self.config.num_kv_blocks for group in self.groups]
        state_bytes = self._bytes_of(_is_state)
        left = min(self.memory.left, self.memory.reservable or self.memory.left) - self._bytes(blocks)
        for number, group in enumerate(self.groups):
            if isinstance(group, StateGroup):
                slots = max(1, min(left // state_bytes, self._usable(group)))
                blocks[number] = self.config.num_linear_attention_blocks or slots
        return self._bytes(blocks), blocks

    def _given_bytes(self) -> tuple[int, list[int]]:
        """On a host each group reserves the whole budget, since memory costs nothing until it is touched."""
        asked, reservable = self.config.cache_size * GIB, self.memory.reservable
        limit = asked or min(self.memory.left, reservable or self.memory.left)
        blocks = [limit // size for size in self.block_bytes]
        if reservable is not None and (self.memory.on_device or self._bytes(blocks) > reservable):
            typical = [self._typical(group) for group in self.groups]
            blocks = [count * limit // self._bytes(typical) for count in typical]
        for number, group in enumerate(self.groups):
            if isinstance(group, StateGroup) and self.config.num_linear_attention_blocks:
                blocks[number] = self.config.num_linear_attention_blocks
            elif not asked:
                blocks[number] = min(blocks[number], self._usable(group))
        return max(limit, sum(self.block_bytes)), [max(1, count) for count in blocks]

    def _usable(self, group: CacheGroup) -> int:
        """The blocks that a full batch and the prefix cache can fill."""
        if isinstance(group, StateGroup):
            return 2 * self.step_tokens + _MOST_CHECKPOINTS  # a sequence may read one and write another
        reach = min(self.context_length, group.window or self.context_length)
        return (self.step_tokens + _MOST_CHECKPOINTS) * self._covering(reach)

    def _typical(self, group: CacheGroup) -> int:
        if isinstance(group, StateGroup):
            return _TYPICAL_STATES
        tokens = min(self.context_length, _TYPICAL_TOKENS)
        # A window layer also holds the chunk that is being computed, and checkpoints.
        return self._covering(min(tokens, 2 * group.window + self.step_tokens) if group.window else tokens)

    def _planner(self, limit: int, blocks: list[int]) -> CheckpointPlanner | None:
        if all(map(_is_full, self.groups)):
            return None
        room, set_aside = {}, self.config.cache_size or self.config.num_linear_attention_blocks
        for shelf, (share, fewest, most) in _ROOMS.items():
            costs = [self._checkpoint_blocks(group, shelf) for group in self.groups]
            by_pool = [count // cost for count, cost in zip(blocks, costs, strict=True) if cost]
            affordable = min(limit // self._bytes(costs), *by_pool)
            room[shelf] = min(max(int(affordable * share * (2 if set_aside else 1)), fewest), most)
        return CheckpointPlanner(self.config.block_size, self._interval, room)

    def _retained(self, group: CacheGroup, blocks: int, planner: CheckpointPlanner | None) -> dict[Shelf, int]:
        if _is_full(group):
            return {Shelf.LASTING: self._retained_in_full(blocks)}
        assert planner
        first = self._covering(group.window) if isinstance(group, KVGroup) else 0  # which overlaps no other
        return {shelf: first + planner.room[shelf] * self._checkpoint_blocks(group, shelf) for shelf in Shelf}

    def _retained_in_full(self, blocks: int) -> int:
        if not self.config.enable_prefix_caching:
            return 0
        if self.config.num_kv_blocks or self.config.cache_size or self.memory.total is None:
            return blocks  # the user has set this memory aside, or it is all resident anyway
        full = self._bytes_of(_is_full)
        return max(1, min(GIB, self.memory.total // 8) // full)

    def _checkpoint_blocks(self, group: CacheGroup, shelf: Shelf) -> int:
        """What one more checkpoint keeps. The windows of passing ones overlap."""
        if isinstance(group, StateGroup):
            return 1
        tokens = min(group.window, self._interval) if shelf == Shelf.PASSING else group.window
        return self._covering(tokens) if tokens else 0

    @property
    def _interval(self) -> int:
        return self.config.block_size * (self.config.cache_interval_multiplier or 0) or CLOSE_INTERVAL

    def _covering(self, tokens: int) -> int:
        """The blocks that so many tokens touch, wherever they start."""
        return -(-(tokens - 1) // self.config.block_size) + 1

    def _bytes(self, blocks: list[int]) -> int:
        return sum(count * size for count, size in zip(blocks, self.block_bytes, strict=True))

    def _bytes_of(self, kind: Callable[[CacheGroup], bool]) -> int:
        """Of one block in each group of a kind."""
        return sum(size for group, size in zip(self.groups, self.block_bytes, strict=True) if kind(group))


def _is_full(group: CacheGroup) -> bool:
    return isinstance(group, KVGroup) and not group.window


def _is_state(group: CacheGroup) -> bool:
    return isinstance(group, StateGroup)
