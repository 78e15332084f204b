"""Loading a model for whatever it is made for: generating, embedding or reranking."""

from relume.loading.tasks import retrieval_task
from relume.runtime.core import Core
from relume.runtime.properties import Model, Properties
from relume.runtime.retriever import Retriever
from relume.sources.resolve import resolve
from relume.types.settings import require


def load_for_own_task(model: Model, properties: Properties, replicas: int = 1) -> Core | Retriever:
    source = resolve(model, refresh=properties.load.refresh, download=False)
    task = retrieval_task(source)
    require(task == "embed" or not properties.pooling, f"--pooling is for an embedder, and {source.name} is none")
    if not task:
        return Core.load(model, properties, replicas)
    for flag, value in {
        "--chat-template": properties.chat_template,
        "--draft-model": properties.draft_model,
        "--mmproj": properties.tower.mmproj,
    }.items():
        require(value is None, f"{flag} is for a model that generates text, and {source.name} does not; leave it out")
    return Retriever.load(model, properties, task)
