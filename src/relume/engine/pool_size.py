"""How many blocks the KV cache gets."""

from typing import NamedTuple

from relume.types.errors import ConfigError
from relume.types.scheduler_config import SchedulerConfig

GIB = 2**30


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
