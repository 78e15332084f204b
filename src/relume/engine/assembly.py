"""Sizes the cache for an engine's models, and makes their runners."""

from typing import TYPE_CHECKING

from relume.backends.backend import Accelerator
from relume.backends.caches import CacheGroup
from relume.backends.host_memory import address_space_left
from relume.engine.cache.allowance import Allowance
from relume.engine.cache.manager import CacheManager
from relume.engine.cache.pool import Storage
from relume.engine.cache.sizing import CacheSizer, Memory
from relume.engine.graph_cache import GraphCache
from relume.engine.runner import STEP_TOKENS, Runner
from relume.loading.model import LoadedModel
from relume.types.scheduler_config import SchedulerConfig

if TYPE_CHECKING:
    from relume.loading.vision import LoadedTower


def assemble(
    models: list[LoadedModel], config: SchedulerConfig, graphs: GraphCache, replicas: int
) -> tuple[list[Runner], CacheManager, Allowance]:
    """One cache serves all the models: it has the groups of each in turn."""
    groups: list[CacheGroup] = [group for model in models for group in model.decoder.cache_groups]
    block_bytes = [
        model.backend.block_bytes(group, config.block_size) for model in models for group in model.decoder.cache_groups
    ]
    allowance = Allowance(sum(map(host_bytes, models)), replicas)
    memory = _memory(models, allowance)
    size = CacheSizer(config, groups, block_bytes, models[0].decoder.context_length, STEP_TOKENS, memory).choose()

    pools, runners = iter(size.pools), []
    for model in models:
        blocks = [next(pools).blocks for _ in model.decoder.cache_groups]
        runners.append(Runner(model.decoder, model.backend, graphs, blocks, config.block_size))
    storages: list[Storage] = [storage for runner in runners for storage in runner.storages]
    fixed = config.num_kv_blocks or config.cache_size or memory.on_device
    return runners, CacheManager(config, groups, storages, size, None if fixed else allowance), allowance


def host_bytes(part: "LoadedModel | LoadedTower") -> int:
    """What its weights take of the host's memory."""
    return part.weight_bytes if _free_on_device(part) is None else 0


def _memory(models: list[LoadedModel], allowance: Allowance) -> Memory:
    if on_devices := [free for model in models if (free := _free_on_device(model)) is not None]:
        return Memory.of_device(min(on_devices))
    address_space = address_space_left()  # half stays for threads' stacks, graphs and a vision tower
    return Memory(allowance.total, allowance.most, None if address_space is None else address_space // 2)


def _free_on_device(part: "LoadedModel | LoadedTower") -> int | None:
    return part.backend.free_memory() if isinstance(part.backend, Accelerator) else None
