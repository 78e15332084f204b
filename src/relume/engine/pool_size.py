"""How many blocks the KV cache gets."""

from typing import NamedTuple

from relume.types.errors import ConfigError
from relume.types.scheduler_config import SchedulerConfig

GIB = 2**30
_DEVICE_SHARE = 0.9  # of a device's free memory...
_STEP_BYTES = 2 * GIB  # ...less this much, for activations, graphs and a vision tower


class PoolSize(NamedTuple):
    blocks: int
    retained: int  # how many the prefix cache may keep while no request uses them


def choose_pool_size(config: SchedulerConfig, block_bytes: int, memory: int) -> PoolSize:
    """Unless a size is set, the pool spans half of `memory`; only the blocks in use or retained are resident."""
    if config.num_kv_blocks or config.cache_size:
        blocks = retained = config.num_kv_blocks or config.cache_size * GIB // block_bytes
        if blocks * block_bytes > memory:
            raise ConfigError(
                f"a KV cache of {blocks * block_bytes / GIB:.1f} GiB is more than this machine's "
                f"{memory / GIB:.1f} GiB of memory; lower {'num_kv_blocks' if config.num_kv_blocks else 'cache_size'}"
            )
    else:
        blocks, retained = memory // 2 // block_bytes, min(GIB, memory // 8) // block_bytes
    return PoolSize(max(1, blocks), max(1, retained) if config.enable_prefix_caching else 0)


def choose_device_pool_size(config: SchedulerConfig, block_bytes: int, free: int) -> PoolSize:
    """A device's pool is all resident, so the prefix cache may keep any of it. The device refuses one too large."""
    usable = max(int(free * _DEVICE_SHARE) - _STEP_BYTES, free // 4)
    blocks = max(1, config.num_kv_blocks or (config.cache_size * GIB or usable) // block_bytes)
    return PoolSize(blocks, blocks if config.enable_prefix_caching else 0)
