"""The cache as the scheduler sees it: all groups at once."""

from collections.abc import Iterable

from relume.backends.caches import CacheGroup, KVGroup
from relume.engine.cache.allowance import Allowance
from relume.engine.cache.checkpoints import Shelf
from relume.engine.cache.groups import GroupManager, Hit, KVManager, StateManager
from relume.engine.cache.pool import BlockPool, Budget, Storage
from relume.engine.cache.sizing import CacheSize
from relume.engine.sequence import Sequence
from relume.types.scheduler_config import SchedulerConfig


class CacheManager:
    """A sequence's life: `match`; in each step `begin_step`, `reserve`, `promise` and perhaps `extend`; `release`."""

    def __init__(
        self,
        config: SchedulerConfig,
        groups: list[CacheGroup],
        storages: list[Storage],
        size: CacheSize,
        allowance: Allowance | None = None,
    ) -> None:
        """With an `allowance`, the cache shrinks below its `size` while others need the host's memory."""
        self._config, self._declared, self._storages = config, groups, storages
        self._size, self._allowance, self.planner = size, allowance, size.checkpoints
        self.block_size = config.block_size
        self.groups: list[GroupManager] = []
        self.clear()

    def clear(self) -> None:
        """Forget all that the blocks hold."""
        for former in self.groups:
            former.pool.index.clear()  # by which the prompt cache's writer knows that a block may change
        self.budget, self.groups = Budget(self._size.limit), []
        for number, (group, storage) in enumerate(zip(self._declared, self._storages, strict=True)):
            pool = BlockPool(self._size.pools[number], storage, self.budget)
            if isinstance(group, KVGroup):
                self.groups.append(KVManager(number, pool, self.block_size, group.window))
            else:
                self.groups.append(StateManager(number, pool, self.block_size))
        self._follow_allowance()

    def close(self) -> None:
        """Let go of the blocks' memory, once all sequences are released."""
        self._declared, self._storages = [], []
        self.clear()

    @property
    def usage(self) -> float:
        """The share in use of whatever is scarcest: the bytes, or one group's blocks."""
        budget = self.budget
        return min(1.0, max([budget.used / budget.limit, *(pool.used / pool.capacity for pool in budget.pools)]))

    def could_hold(self, tokens: int) -> bool:
        """False if a sequence of this length is too long even for an empty cache."""
        needs = [(group.pool, group.fewest_blocks(tokens)) for group in self.groups]
        size = sum(blocks * pool.block_bytes for pool, blocks in needs)
        return size <= self._size.limit and all(blocks <= pool.capacity for pool, blocks in needs)

    def why_too_small(self) -> str:
        """For a request that does not fit even alone."""
        config = self._config
        size, setting = f"{self.budget.limit / 2**20:,.0f} MiB", "cache_size (--kv-cache-size)"
        if self.budget.limit < self._size.limit:
            size += ", which is all that other models and programs leave of the memory"
        if config.num_kv_blocks:
            size, setting = f"{config.num_kv_blocks} blocks of {config.block_size} tokens", "num_kv_blocks"
        if config.num_linear_attention_blocks:
            size += f" and {config.num_linear_attention_blocks} states"
            setting += " or num_linear_attention_blocks"
        advice = f"raise {setting}, or ask for fewer tokens or sequences"
        return f"the request needs more than the KV cache's {size}; {advice}"

    def begin_step(self, sequences: Iterable[Sequence]) -> None:
        """Take back from the running sequences what only the last step needed."""
        for sequence in sequences:
            if sequence.tables:
                self._publish(sequence)  # accepted drafts
                for group in self.groups:
                    group.trim(sequence)
        for group in self.groups:
            if isinstance(group, KVManager):
                group.promised.clear()
        self._follow_allowance()

    def match(self, sequence: Sequence, limit: int) -> None:
        """Give a sequence with no tables the longest beginning, up to `limit`, that every group can serve."""
        hits, longest = self._find(sequence, limit)
        length = hits[0].length
        sequence.tables, sequence.computed, sequence.published = [hit.table for hit in hits], length, length
        self._hold(sequence)
        if checkpoints := sequence.checkpoints:
            checkpoints.add([longest])  # two prompts part here, so a third may too
            for position, shelf in checkpoints.between(0, length):
                if shelf != Shelf.PASSING:  # a system prompt's must not grow old while chats go through it
                    self._keep(sequence, position, shelf)

    def hit_length(self, sequence: Sequence, limit: int) -> int:
        """What `match` would find now."""
        return self._find(sequence, limit)[0][0].length if sequence.digests else 0

    def reserve(self, sequence: Sequence, end: int) -> bool:
        """Get blocks to compute the tokens from `computed` up to `end`, or change nothing and return false."""
        if not self.budget.fits((group.pool, group.missing(sequence, end)) for group in self.groups):
            return False
        for group in self.groups:
            group.reserve(sequence, end)
        return True

    def promise(self, sequence: Sequence, end: int) -> None:
        """Count the reserved tokens as computed, so that later chunks of the same step can share them."""
        for group in self.groups:
            group.prepare(sequence, end)
        sequence.computed = end
        self._publish(sequence)

    def extend(self, sequence: Sequence, end: int, evict: bool) -> int:
        """After `promise`, add what blocks there are for drafts up to `end`, and return how far they reach."""
        for group in self.groups:
            end = group.extend(sequence, end, evict)
        return end

    def fork(self, sequence: Sequence) -> Sequence:
        self._hold(sequence)
        return sequence.copy()

    def release(self, sequence: Sequence, keep: bool = True) -> None:
        """Take a sequence's blocks back. With `keep`, the prefix cache can resume where it has got to."""
        if not sequence.tables:
            return
        if keep and self._config.enable_prefix_caching:
            self._publish(sequence, ending=True)
        for group, table in zip(self.groups, sequence.tables, strict=True):
            for block in group.blocks_in(table):
                group.pool.drop(block)
        sequence.forget_tables()

    def rest(self) -> None:
        """With no sequence left, give the system back the blocks that nobody keeps."""
        for pool in self.budget.pools:
            while not self._config.enable_prefix_caching and pool.oldest():  # kept for a request's own sequences
                pool.evict_oldest()
            pool.give_back_spare()

    def _find(self, sequence: Sequence, limit: int) -> tuple[list[Hit], int]:
        """Each group's hit, all of one length, and the longest that any group had."""
        hits = [group.find(sequence, limit if sequence.digests else 0) for group in self.groups]
        longest = max(hit.length for hit in hits)
        while (length := min(hit.length for hit in hits)) < max(hit.length for hit in hits):
            hits = [group.find(sequence, length) for group in self.groups]
        return hits, longest

    def _follow_allowance(self) -> None:
        if self._allowance:
            self.budget.set_limit(min(self._size.limit, self._allowance.limit(self.budget.resident)))

    def _hold(self, sequence: Sequence) -> None:
        for group, table in zip(self.groups, sequence.tables, strict=True):
            for block in group.blocks_in(table):
                group.pool.hold(block)

    def _publish(self, sequence: Sequence, ending: bool = False) -> None:
        if not sequence.digests or (sequence.published == sequence.computed and not ending):
            return
        for group in self.groups:
            group.publish(sequence, ending)
        if sequence.checkpoints:
            for position, shelf in sequence.checkpoints.between(sequence.published, sequence.computed):
                self._keep(sequence, position, shelf)
            if ending and sequence.computed:
                self._keep(sequence, sequence.computed, Shelf.LASTING)
        sequence.published = sequence.computed

    def _keep(self, sequence: Sequence, position: int, shelf: Shelf) -> None:
        for group in self.groups:
            group.keep(sequence, position, shelf)
