"""Encoders that were trained from decoders: EmbeddingGemma, which sees both ways, and Qwen3's, which stay causal."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.packed_attention import PackedAttention
from relume.models.blocks.projection import Projection
from relume.models.conventions import GGUF, HF, Taker
from relume.models.decoder import DecoderConfig
from relume.models.encoder import EncoderConfig
from relume.models.encoders.common import with_classifier
from relume.models.families import gemma3, qwen
from relume.models.metadata import Metadata
from relume.models.stack import Stack
from relume.models.weights import Weights
from relume.types.errors import ModelError

_READ_HERE = {"attention.causal": None, "pooling_type": None}  # a decoder refuses them


def gemma_from_hf(settings: Metadata, weights: Weights, classifies: bool) -> EncoderConfig:
    _refuse_classifier(classifies)
    _add_prefix(weights)
    decoder = gemma3.from_hf(settings.with_values(tie_word_embeddings=True), weights)
    return _as_encoder(decoder, causal=not settings.flag("use_bidirectional_attention", False))


def gemma_from_gguf(keys: Metadata, weights: Weights, classifies: bool) -> EncoderConfig:
    _refuse_classifier(classifies)
    config = _as_encoder(gemma3.from_gguf(keys.with_values(**_READ_HERE), weights), causal=False)
    take, head = Taker(weights, GGUF, config.width), list[Projection]()
    for name in ("dense_2", "dense_3"):
        if take.has(name + ".weight"):
            head.append(Projection(head[-1].outputs if head else config.width, take.height(name + ".weight")))
            head[-1].take(take, len(head) - 1, name)
    return replace(config, pooling=("mean",), head=tuple(head))


def qwen3_from_hf(settings: Metadata, weights: Weights, classifies: bool) -> EncoderConfig:
    settings.refuse("use_bidirectional_attention", unless=False)
    _add_prefix(weights)
    if "lm_head.weight" not in weights and not (classifies and "score.weight" not in weights):
        settings = settings.with_values(tie_word_embeddings=True)  # no logits are needed
    config = _as_encoder(qwen.qwen3_from_hf(settings, weights), settings.flag("is_causal", True))
    take = Taker(weights, HF.with_names({"cls.output.weight": "score.weight"}), config.width)
    return with_classifier(config, take, "lasttoken") if classifies and take.has("cls.output.weight") else config


def qwen3_from_gguf(keys: Metadata, weights: Weights, classifies: bool) -> EncoderConfig:
    decoder = qwen.qwen3_from_gguf(keys.with_values(**_READ_HERE), weights)
    config, take = _as_encoder(decoder, keys.flag("attention.causal", True)), Taker(weights, GGUF, decoder.width)
    if not (classifies and take.has("cls.output.weight")):
        return config
    config = with_classifier(config, take, "lasttoken")
    labels = keys.get("classifier.output_labels", ["yes", "no"])
    if config.output_width == 2 and isinstance(labels, Iterable) and list(labels) == ["yes", "no"]:
        take.reorder("head.0.pooled", [(1, 1), (0, 1)])  # a score is that of the second label
    return config


def with_token_scores(config: EncoderConfig, weights: Weights, tokens: Sequence[int]) -> EncoderConfig:
    """A head that gives the logits of a few tokens, such as "no" and "yes"."""
    (table,) = weights.matrices.get("output") or weights.matrices["embedding"]
    if not all(0 <= token < table.rows for token in tokens):
        raise ModelError(f"The model scores by tokens {list(tokens)}, which are not all in its vocabulary.")
    weights.matrices["head.0.pooled"] = [table.section(token, 1) for token in tokens]
    return replace(config, pooling=("lasttoken",), head=(Projection(config.width, len(tokens)),))


def _as_encoder(decoder: DecoderConfig, causal: bool) -> EncoderConfig:
    def packed(attention: SelfAttention) -> PackedAttention:
        window = attention.window if causal or not attention.window else attention.window // 2 + 1  # half each way
        return replace(PackedAttention.like(attention), window=window)

    layers = (replace(each, mixer=packed(cast(SelfAttention, each.mixer))) for each in decoder.stack.layers)
    return EncoderConfig(
        architecture=decoder.architecture,
        vocab_size=decoder.vocab_size,
        width=decoder.width,
        context_length=decoder.context_length,
        stack=Stack(tuple(layers)),
        output_norm=decoder.output_norm,
        embedding_scale=decoder.embedding_scale,
        causal=causal,
    )


def _add_prefix(weights: Weights) -> None:
    """A model that is saved without its output matrix has none."""
    for module in ("embed_tokens.", "layers.", "norm."):
        weights.rename(module, "model." + module)


def _refuse_classifier(classifies: bool) -> None:
    if classifies:
        raise ModelError("Relume runs Gemma 3 as an embedder, but not as a reranker.")
