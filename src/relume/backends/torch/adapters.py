"""LoRA adapters on a device, in float32. A pass with adapters is never captured, so slots are a plain list."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from relume.backends.adapters import Updates

TorchAdapter: TypeAlias = dict[str, list[tuple[Tensor, Tensor, int]]]  # down, up times its scale, and the first row


def to_device(updates: Updates, device: torch.device) -> TorchAdapter:
    return {
        name: [
            (torch.tensor(part.down, device=device), torch.tensor(part.up * part.scale, device=device), part.first_row)
            for part in parts
        ]
        for name, parts in updates.items()
    }


class TorchAdapterSlots:
    def __init__(self) -> None:
        self._adapters: Sequence[TorchAdapter] = ()

    def fill(self, adapters: Sequence[TorchAdapter]) -> None:
        self._adapters = adapters

    def add_to(self, out: Tensor, x: Tensor, name: str, strengths: Tensor) -> Tensor:
        for slot, adapter in enumerate(self._adapters):
            for down, up, first in adapter.get(name, ()):
                out[:, first : first + len(up)] += (x @ down.T * strengths[:, slot, None]) @ up.T
        return out
