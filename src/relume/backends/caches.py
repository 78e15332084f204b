"""What a model remembers of a sequence. It sorts its layers into groups, and each group gets a cache of blocks."""

from dataclasses import dataclass
from typing import TypeAlias

from relume.formats.tensors import TensorType
from relume.types.errors import ConfigError


@dataclass(frozen=True, slots=True)
class KVGroup:
    """Attention layers of one shape and reach. A block holds `block_size` tokens of all its layers."""

    layers: int
    kv_heads: int
    head_size: int
    window: int = 0  # 0 is full attention
    type: TensorType = TensorType.F16

    def __post_init__(self) -> None:
        if self.type is not TensorType.F16:
            raise ConfigError(f"keys and values are stored as F16, not as {self.type.name}")


@dataclass(frozen=True, slots=True)
class StateGroup:
    """Recurrent layers. A block, also called a slot, holds one sequence's state in all its layers."""

    layers: int
    sizes: tuple[int, ...]  # float32 values in each part of a layer's state; an op is told its part


CacheGroup: TypeAlias = KVGroup | StateGroup
