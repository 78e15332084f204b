"""How much the engine does in a step, and how large its KV cache is."""

from collections.abc import Mapping
from typing import ClassVar

from relume.types.settings import Check, Settings, count, require

MAX_BLOCK_SIZE = 1024


class SchedulerConfig(Settings):
    max_num_batched_tokens: int = 256
    num_kv_blocks: int = 0  # wins over cache_size; with both 0 the cache grows on demand
    cache_size: int = 0  # GiB
    block_size: int = 32
    dynamic_split_fuse: bool = True
    max_num_seqs: int = 256  # requests running at once; only without dynamic_split_fuse
    enable_prefix_caching: bool = False
    use_cache_eviction: bool = False
    cache_eviction_config: None = None
    use_sparse_attention: bool = False
    sparse_attention_config: None = None
    num_linear_attention_blocks: int = 0  # slots for recurrent states; 0 leaves it to the memory
    cache_interval_multiplier: int | None = None  # blocks between passing checkpoints

    _checks: ClassVar[Mapping[str, Check]] = {
        "cache_interval_multiplier": lambda name, value: None if value is None else count(name, value)
    }
    _unsupported: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("use_cache_eviction", "cache_eviction_config"), "cache eviction"),
        **dict.fromkeys(("use_sparse_attention", "sparse_attention_config"), "sparse attention"),
    }

    def validate(self) -> None:
        require(
            self.cache_interval_multiplier != 0 or not self.enable_prefix_caching,
            "with enable_prefix_caching, cache_interval_multiplier must be at least 1, or None",
        )
        require(self.max_num_batched_tokens > 0, "max_num_batched_tokens must be at least 1")
        require(self.max_num_seqs > 0, "max_num_seqs must be at least 1")
        require(
            1 <= self.block_size <= MAX_BLOCK_SIZE,
            f"block_size must be from 1 to {MAX_BLOCK_SIZE}, not {self.block_size}",
        )
        require(
            self.dynamic_split_fuse or self.max_num_seqs <= self.max_num_batched_tokens,
            f"without dynamic_split_fuse, max_num_seqs ({self.max_num_seqs}) must not exceed "
            f"max_num_batched_tokens ({self.max_num_batched_tokens})",
        )

    def to_string(self) -> str:
        names = (name for name in self._defaults if name not in self._unsupported)
        return "SchedulerConfig {\n" + "".join(f"  {name}: {getattr(self, name)}\n" for name in names) + "}"
