"""Plans an embedder or a reranker: its family's layers, and then the modules of sentence-transformers."""

import re
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relume.backends.ops import Activation
from relume.formats.checkpoint import Checkpoint
from relume.formats.files import quoted
from relume.formats.rows import SourceRows
from relume.formats.safetensors import read_safetensors
from relume.loading import sentence_files
from relume.loading.sentence_files import Module, TextSettings
from relume.loading.tasks import GGUF_RANK, USES, architecture_of, retrieval_task
from relume.models.blocks.projection import Projection
from relume.models.conventions import GGUF, Taker
from relume.models.encoder import EncoderConfig, PoolingMode, Task
from relume.models.encoders import EXPORTED_ENCODERS, GGUF_ENCODERS, HF_ENCODERS, Family
from relume.models.encoders.decoders import with_token_scores
from relume.models.metadata import MAX_WIDTH, Metadata
from relume.models.weights import Weights
from relume.sources.resolve import Source
from relume.text.spec import read_tokenizer_spec
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ModelError

_GGUF_POOLINGS: dict[int, PoolingMode] = {1: "mean", 2: "cls", 3: "lasttoken"}
_MODULE_ORDER = re.compile(r"(Transformer( Pooling( Dense)*( Normalize)?| LogitScore)?)?")
_DENSE_ACTIVATIONS: dict[str, Activation | Literal["tanh"]] = {
    "torch.nn.modules.linear.Identity": "identity",
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.Sigmoid": "sigmoid",
}


class EncoderPlan(NamedTuple):
    config: EncoderConfig
    settings: TextSettings
    matrices: dict[str, list[SourceRows]]
    vectors: dict[str, NDArray[np.float32]]


def find_family(source: Source, metadata: dict[str, object], task: Task) -> Family:
    """Refuses a model that is for another task. It needs only the metadata."""
    name, found = architecture_of(source, metadata), retrieval_task(source, metadata)
    if found and found != task:
        raise ModelError(f"{source.name} is {USES[found]}.")
    families = GGUF_ENCODERS if source.kind == "gguf" else HF_ENCODERS
    if name not in families or not (found or name == "qwen3"):  # any Qwen3 may be one that has been renamed
        kind = "an embedding model" if task == "embed" else "a reranker"
        raise ModelError(
            f"{source.name} ({quoted(name)}) is not {kind} that Relume runs; `relume models` lists those. "
            "For a model that generates text, use LLMPipeline."
        )
    if source.kind == "openvino" and name not in EXPORTED_ENCODERS:
        raise ModelError(f"Relume does not read OpenVINO exports of the {name!r} architecture; use the original model.")
    return families[name]


def plan_encoder(source: Source, checkpoint: Checkpoint, task: Task) -> EncoderPlan:
    """Check the whole config and every tensor's shape. No matrix is read."""
    family, modules = find_family(source, checkpoint.metadata, task), _checked_modules(source)
    settings, weights = Metadata(checkpoint.metadata), Weights(checkpoint)
    if source.kind == "gguf":
        settings = settings.under(architecture_of(source, checkpoint.metadata) + ".")
    for key in ("quantization_config", "add_cross_attention"):
        settings.refuse(key, unless=False)
    pools = any(module.kind == "Pooling" for module in modules)
    config = family(settings, weights, task == "rerank" and not pools)
    if task == "embed" and (mode := _GGUF_POOLINGS.get(settings.count("pooling_type", GGUF_RANK, 0, least=0))):
        config = replace(config, pooling=(mode,))
    for module in modules:
        config = _with_module(config, weights, source, module)
    if task == "rerank" and not config.head:
        config = with_token_scores(config, weights, _no_and_yes(source, checkpoint))
    weights.matrices.pop("output", None)
    weights.finish()
    text_settings = sentence_files.read_text_settings(source, modules, config, task)
    return EncoderPlan(config, text_settings, weights.matrices, weights.vectors)


def _checked_modules(source: Source) -> list[Module]:
    modules = sentence_files.read_modules(source)
    if not _MODULE_ORDER.fullmatch(kinds := " ".join(module.kind for module in modules)):
        raise ModelError(
            f"{source.name} has the modules {kinds!r:.200}; Relume runs a Transformer that is followed by Pooling, "
            "Dense and Normalize, or by LogitScore."
        )
    return modules


def _with_module(config: EncoderConfig, weights: Weights, source: Source, module: Module) -> EncoderConfig:
    if module.kind in ("Transformer", "Normalize"):
        return config
    settings = sentence_files.module_settings(source, module)
    if module.kind == "Pooling":
        return replace(config, pooling=sentence_files.read_pooling(settings))
    if module.kind == "LogitScore":
        return with_token_scores(config, weights, sentence_files.read_scored_tokens(settings))
    settings.refuse("use_residual", unless=False)
    settings.refuse("module_input_name", unless="sentence_embedding")
    activation = settings.choice("activation_function", _DENSE_ACTIVATIONS, "torch.nn.modules.activation.Tanh")
    dense = Projection(config.output_width, settings.count("out_features", MAX_WIDTH), activation)
    own = Weights(read_safetensors([source.map(sentence_files.module_file(source, module, "model.safetensors"))], {}))
    dense.take(Taker(own, GGUF, config.width), len(config.head), "linear")
    own.finish()
    weights.matrices |= own.matrices
    weights.vectors |= own.vectors
    return replace(config, head=(*config.head, dense))


def _no_and_yes(source: Source, checkpoint: Checkpoint) -> list[int]:
    tokenizer = Tokenizer.from_spec(read_tokenizer_spec(source, checkpoint))
    tokens = [token for word in ("no", "yes") for token in tokenizer.encode_ids(word, add_special_tokens=False)]
    if len(tokens) != 2:
        raise ModelError(f'{source.name} is no reranker: it has no classifier, and no tokens for "yes" and "no".')
    return tokens
