"""Caches on a PyTorch device. They are never cleared: nothing unwritten is ever used."""

import torch
from torch import Tensor

from relume.backends import paging
from relume.backends.caches import CacheGroup, KVGroup, KVPrecision, StateGroup
from relume.types.errors import ConfigError


def require_f16(precision: KVPrecision) -> None:
    if precision != "f16":
        raise ConfigError(f'PyTorch devices have no {precision} KV cache; use f16, or the device "CPU"')


def block_bytes(group: CacheGroup, block_size: int) -> int:
    if isinstance(group, KVGroup):
        require_f16(group.precision)
        codes = (1 if group.latent_size else 2) * group.kv_heads * group.head_size * torch.float16.itemsize
        return group.layers * block_size * (codes + group.note_size * torch.float32.itemsize)
    return group.layers * sum(group.sizes) * torch.float32.itemsize


def _discard(contiguous: Tensor) -> None:
    if contiguous.is_cpu:
        paging.discard(contiguous.data_ptr(), contiguous.nbytes)


class TorchKVCache:
    """F16, as (layers, keys or values, slots, heads, head size). A slot holds one token; latents have no values."""

    def __init__(self, group: KVGroup, blocks: int, block_size: int, device: torch.device) -> None:
        self.group, self.block_size = group, block_size
        self.notes = torch.empty(group.layers, blocks * block_size, group.note_size, dtype=torch.float32, device=device)
        size = group.layers, 1 if group.latent_size else 2, blocks * block_size, group.kv_heads, group.head_size
        self.slots = torch.empty(size, dtype=torch.float16, device=device)

    def block(self, index: int) -> Tensor:
        return self.slots[:, :, index * self.block_size : (index + 1) * self.block_size]

    def copy_block(self, source: int, target: int) -> None:
        self.block(target).copy_(self.block(source))
        notes = torch.unflatten(self.notes, 1, (self.notes.shape[1] // self.block_size, self.block_size))
        notes[:, target] = notes[:, source]

    def keys_and_values(self, layer: int) -> tuple[Tensor, Tensor]:
        return self.slots[layer, 0], self.slots[layer, -1, :, :, : self.group.value_size]

    def locate(self, block_table: Tensor, table_starts: Tensor, indices: Tensor) -> Tensor:
        """The slots of cache indices."""
        blocks = block_table.flatten()[table_starts + indices // self.block_size]
        return blocks.long() * self.block_size + indices % self.block_size

    def release(self, blocks: range) -> None:
        for by_slot in (*self.slots.flatten(0, 1), *(self.notes if self.group.note_size else ())):
            _discard(by_slot[blocks.start * self.block_size : blocks.stop * self.block_size])


class TorchStateCache:
    """Float32, as (slots, layers, a layer's parts end to end)."""

    def __init__(self, group: StateGroup, slots: int, device: torch.device) -> None:
        self._sizes = list(group.sizes)
        self.slots = torch.empty(slots, group.layers, sum(group.sizes), dtype=torch.float32, device=device)

    def part(self, layer: int, part: int) -> Tensor:
        """A view with a row for each slot."""
        return torch.split(self.slots[:, layer], self._sizes, dim=1)[part]

    def release(self, blocks: range) -> None:
        _discard(self.slots[blocks.start : blocks.stop])
