"""The CPU's caches. Each block holds all layers of its group, so the memory in use is one piece."""

from relume.backends import memory, paging
from relume.backends.caches import CacheGroup, KVGroup, KVPrecision, StateGroup
from relume.backends.cpu.operands import VALUE_BYTES, address_of
from relume.backends.cpu.packing import round_up

SHEET_TOKENS = 16
_CACHE_LINE = 64
_PAGE = 4096


def kv_layer_bytes(heads: int, head_size: int, block_size: int, precision: KVPrecision) -> int:
    """The keys and values of one block in one layer, as csrc/kernels/sheets.h lays them out."""
    code_bytes, steps = (2, 1) if precision == "f16" else (1, 2)
    token = 2 * round_up(head_size, SHEET_TOKENS) * code_bytes + steps * VALUE_BYTES
    return heads * round_up(block_size, SHEET_TOKENS) * token


def _part_bytes(group: StateGroup) -> list[int]:
    return [round_up(size * VALUE_BYTES, _CACHE_LINE) for size in group.sizes]


def block_bytes(group: CacheGroup, block_size: int) -> int:
    if isinstance(group, KVGroup):
        layer = kv_layer_bytes(group.kv_heads, group.head_size, block_size, group.precision)
    else:
        layer = sum(_part_bytes(group))
    # An odd number of pages keeps a sequence's blocks out of each other's cache sets.
    pages = -(-group.layers * layer // _PAGE)
    return (pages | 1) * _PAGE


class CpuCache:
    def __init__(self, group: CacheGroup, blocks: int, block_size: int) -> None:
        size = block_bytes(group, block_size)
        self.blocks = memory.reserve(blocks * size).reshape(blocks, size)

    def release(self, blocks: range) -> None:
        unused = self.blocks[blocks.start : blocks.stop]
        paging.discard(address_of(unused), unused.nbytes)


class CpuKVCache(CpuCache):
    def __init__(self, group: KVGroup, blocks: int, block_size: int) -> None:
        super().__init__(group, blocks, block_size)
        self.group, self.block_size = group, block_size

    def layer_words(self, layer: int) -> tuple[int, ...]:
        """The start of `Pages` in csrc/kernels/pages.h."""
        heads, head_size = self.group.kv_heads, self.group.head_size
        layer_bytes = kv_layer_bytes(heads, head_size, self.block_size, self.group.precision)
        return address_of(self.blocks) + layer * layer_bytes, self.blocks.shape[1], self.block_size, heads, head_size


class CpuStateCache(CpuCache):
    def __init__(self, group: StateGroup, slots: int) -> None:
        super().__init__(group, slots, 1)
        self.group = group

    def part_words(self, layer: int, part: int) -> tuple[int, ...]:
        """The start of `States` in csrc/kernels/states.h."""
        parts = _part_bytes(self.group)
        return address_of(self.blocks) + layer * sum(parts) + sum(parts[:part]), self.blocks.shape[1] // VALUE_BYTES
