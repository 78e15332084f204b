"""The families of embedders and rerankers. Each reads a file's keys, takes its weights and returns its config."""

from collections.abc import Callable
from typing import TypeAlias

from relume.models.encoder import EncoderConfig
from relume.models.encoders import bert, decoders, modernbert, nomic_bert
from relume.models.metadata import Metadata
from relume.models.weights import Weights

# The last argument says whether to take the model's classifier too.
Family: TypeAlias = Callable[[Metadata, Weights, bool], EncoderConfig]

HF_ENCODERS: dict[str, Family] = {  # by config.json's model_type
    "bert": bert.bert_from_hf,
    "gemma3_text": decoders.gemma_from_hf,
    "modernbert": modernbert.from_hf,
    "mpnet": bert.mpnet_from_hf,
    "nomic_bert": nomic_bert.from_hf,
    "qwen3": decoders.qwen3_from_hf,
    "roberta": bert.roberta_from_hf,
    "xlm-roberta": bert.roberta_from_hf,
}
# Those whose OpenVINO exports have been compared with OpenVINO's own results.
EXPORTED_ENCODERS = ("bert", "gemma3_text", "mpnet", "qwen3", "roberta", "xlm-roberta")
GGUF_ENCODERS: dict[str, Family] = {  # by general.architecture
    "bert": bert.from_gguf,
    "gemma-embedding": decoders.gemma_from_gguf,
    "modern-bert": modernbert.from_gguf,
    "nomic-bert": nomic_bert.from_gguf,
    "qwen3": decoders.qwen3_from_gguf,
}
