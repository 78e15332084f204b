"""Tells embedders and rerankers from models that generate, by their headers alone."""

from typing import Any

from relume.loading.sentence_files import read_modules
from relume.models.encoder import Task
from relume.sources.resolve import Source
from relume.types.errors import ModelError

GGUF_RANK = 4  # the `pooling_type` of a reranker
USES: dict[Task, str] = {
    "embed": "an embedding model; use TextEmbeddingPipeline, `relume embed` or /v1/embeddings",
    "rerank": "a reranker; use TextRerankPipeline or /v1/rerank",
}
_NEVER_GENERATE = (
    *("bert", "roberta", "xlm-roberta", "mpnet", "nomic_bert", "modernbert"),
    *("nomic-bert", "modern-bert", "gemma-embedding"),
)


def architecture_of(source: Source, metadata: dict[str, Any]) -> str:
    return str(metadata.get("general.architecture" if source.kind == "gguf" else "model_type"))


def retrieval_task(source: Source, metadata: dict[str, Any] | None = None) -> Task | None:
    """None for a model that generates. `source` may be a `Preview`, and `metadata` is its own, if that has been read.

    Qwen3's embedders and rerankers may have just the files of a chat model, and then their names tell.
    """
    metadata = source.read_metadata() if metadata is None else metadata
    if (task := stated_task(source, metadata)) or architecture_of(source, metadata) != "qwen3":
        return task
    name = f"{source.name.rpartition('/')[2]} {metadata.get('general.name', '')}".lower()
    return "rerank" if "rerank" in name else "embed" if "embedding" in name else None


def stated_task(source: Source, metadata: dict[str, Any]) -> Task | None:
    """What the files themselves say."""
    architecture = architecture_of(source, metadata)
    if source.kind == "gguf":
        pooling = metadata.get(f"{architecture}.pooling_type")
        pooling = pooling if str(pooling).isdecimal() else 0
        if architecture not in _NEVER_GENERATE and not pooling:
            return None
        # Only the tensors tell of some rerankers. Labels do not: an embedder's config may have them too.
        return "rerank" if pooling == GGUF_RANK or "cls.output.weight" in source.open().tensors else "embed"
    kinds, classes = {module.kind for module in read_modules(source)}, str(metadata.get("architectures"))
    if "Pooling" in kinds:
        cross = source.read_json("config_sentence_transformers.json").get("model_type") == "CrossEncoder"
        return "rerank" if cross else "embed"
    if "LogitScore" in kinds or (
        "ForSequenceClassification" in classes and architecture in (*_NEVER_GENERATE, "qwen3")
    ):
        return "rerank"
    sees_both_ways = architecture == "gemma3_text" and metadata.get("use_bidirectional_attention") is True
    return "embed" if architecture in _NEVER_GENERATE or sees_both_ways or "Qwen3Model" in classes else None


def refuse_encoder(source: Source, metadata: dict[str, Any]) -> None:
    """For what wants to generate. A reranker that scores by its logits can do that too."""
    task = stated_task(source, metadata)
    if task and not (task == "rerank" and "ForCausalLM" in str(metadata.get("architectures"))):
        raise ModelError(f"{source.name} cannot generate text: it is {USES[task]}.")
