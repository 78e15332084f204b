"""Loading a model for whatever it is made for: generating, embedding or reranking."""

from relume.loading.tasks import retrieval_task
from relume.runtime.core import Core
from relume.runtime.properties import Model, Properties
from relume.runtime.retriever import Retriever
from relume.sources.resolve import resolve
from relume.types.errors import ConfigError
from relume.types.settings import require


def load_for_own_task(model: Model, properties: Properties, replicas: int = 1) -> Core | Retriever:
    source = resolve(model, refresh=properties.load.refresh, download=False)
    task = retrieval_task(source)
    require(task == "embed" or not properties.pooling, f"--pooling is for an embedder, and {source.name} is none")
    if not task:
        return Core.load(model, properties, replicas)
    if flag := _flag_for_generating(properties):
        raise ConfigError(f"{flag} is for a model that generates text, and {source.name} does not; leave it out")
    return Retriever.load(model, properties, task)


def _flag_for_generating(properties: Properties) -> str | None:
    """The first that was given, of those that would do nothing for an embedder or a reranker."""
    given = {
        "--chat-template": properties.chat_template is not None,
        "--draft-model": properties.draft_model,
        "--mtp": properties.mtp is True,
        "--max-context": properties.load.max_context,
        "--kv-cache-size": properties.scheduler_config and properties.scheduler_config.cache_size,
        "--kv-cache-type": properties.load.kv_cache_type != "f16",
        "--mmproj": properties.tower.mmproj is not None,
        "--max-image-tokens": properties.tower.max_image_tokens,
    }
    return next((flag for flag, is_given in given.items() if is_given), None)
