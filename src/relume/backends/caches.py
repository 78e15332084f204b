"""What a model remembers of a sequence. It sorts its layers into groups, and each group gets a cache of blocks."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

KVPrecision: TypeAlias = Literal["f16", "u8"]


@dataclass(frozen=True, slots=True)
class KVGroup:
    """Attention layers of one shape and reach. A block holds `block_size` tokens of all its layers."""

    layers: int
    kv_heads: int
    head_size: int
    window: int = 0  # 0 is full attention
    precision: KVPrecision = "f16"  # of the stored keys and values
    latent_size: int = 0  # if set, no values are stored: the first so many columns of a key are its value
    note_size: int = 0  # float32 values that each token keeps beside its key, for `Ops.store_notes`

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size


@dataclass(frozen=True, slots=True)
class StateGroup:
    """Recurrent layers. A block, also called a slot, holds one sequence's state in all its layers."""

    layers: int
    sizes: tuple[int, ...]  # float32 values in each part of a layer's state; an op is told its part


CacheGroup: TypeAlias = KVGroup | StateGroup
