"""What the user asks of the prompt cache, and whether an engine can have it."""

import os
from typing import TYPE_CHECKING, NamedTuple

from relume.engine.cache.manager import CacheManager
from relume.loading.model import LoadedModel
from relume.loading.store.cache import ModelCache
from relume.types.errors import ConfigError

if TYPE_CHECKING:
    from relume.engine.cache.disk.prompt_cache import PromptCache


class PromptCacheOptions(NamedTuple):
    cache_dir: str | os.PathLike[str]
    limit: int  # bytes
    required: bool  # if not, models that cannot have it run without

    def open(self, cache: CacheManager, models: list[LoadedModel]) -> "PromptCache | None":
        from relume.engine.cache.disk.keys import models_key
        from relume.engine.cache.disk.prompt_cache import PromptCache
        from relume.loading.store.prompt_folder import PromptFolder

        # Now, and not for the first long prompt: by then an upgrade may have replaced the code that is running.
        if key := models_key(models, cache.block_size):
            return PromptCache(cache, models, key, PromptFolder(ModelCache(self.cache_dir).folder), self.limit)
        if self.required:
            raise ConfigError("prompt_cache needs the model and its draft model on the CPU, each with a cache_dir")
        return None
