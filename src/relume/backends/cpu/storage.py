"""The CPU's caches. Each block holds all layers of its group, so the memory in use is one piece."""

from relume.backends import memory, paging
from relume.backends.caches import CacheGroup, KVGroup, StateGroup
from relume.backends.cpu.operands import VALUE_BYTES, address_of
from relume.backends.cpu.packing import round_up
from relume.types.errors import ConfigError

SHEET_TOKENS = 16
_CACHE_LINE = 64
_PAGE = 4096


def sheet_kind(group: KVGroup) -> str:
    """As the kernels' names have it."""
    if group.latent_size and group.precision != "f16":
        raise ConfigError(
            f"This model's cache is compressed already (MLA), and has no {group.precision} form; use f16."
        )
    return "latent" if group.latent_size else group.precision


def _sheet_bytes(group: KVGroup, block_size: int) -> int:
    """The keys and values of one block in one layer, as csrc/kernels/sheets.h lays them out."""
    bytes_a_column, steps = {"f16": (4, 1), "u8": (2, 2), "latent": (2, 1)}[sheet_kind(group)]
    token = round_up(group.head_size, SHEET_TOKENS) * bytes_a_column + steps * VALUE_BYTES
    return group.kv_heads * round_up(block_size, SHEET_TOKENS) * token


def kv_layer_bytes(group: KVGroup, block_size: int) -> int:
    """Its sheets, and then its notes."""
    return _sheet_bytes(group, block_size) + round_up(block_size * group.note_size * VALUE_BYTES, _CACHE_LINE)


def _part_bytes(group: StateGroup) -> list[int]:
    return [round_up(size * VALUE_BYTES, _CACHE_LINE) for size in group.sizes]


def block_bytes(group: CacheGroup, block_size: int) -> int:
    layer = kv_layer_bytes(group, block_size) if isinstance(group, KVGroup) else sum(_part_bytes(group))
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
        shape = self.group.kv_heads, self.group.head_size, self.group.value_size
        return self._layer_address(layer), self.blocks.shape[1], self.block_size, *shape

    def note_words(self, layer: int) -> tuple[int, ...]:
        """The start of `Notes` in csrc/kernels/selection.h."""
        start = self._layer_address(layer) + _sheet_bytes(self.group, self.block_size)
        return start, self.blocks.shape[1], self.block_size, self.group.note_size

    def _layer_address(self, layer: int) -> int:
        return address_of(self.blocks) + layer * kv_layer_bytes(self.group, self.block_size)


class CpuStateCache(CpuCache):
    def __init__(self, group: StateGroup, slots: int) -> None:
        super().__init__(group, slots, 1)
        self.group = group

    def part_words(self, layer: int, part: int) -> tuple[int, ...]:
        """The start of `States` in csrc/kernels/states.h."""
        parts = _part_bytes(self.group)
        return address_of(self.blocks) + layer * sum(parts) + sum(parts[:part]), self.blocks.shape[1] // VALUE_BYTES
