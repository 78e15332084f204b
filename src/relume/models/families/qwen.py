"""Qwen2 and 2.5: biases on Q, K and V. Qwen3: a norm on each head instead. Qwen3-MoE: that with experts."""

from dataclasses import replace

from relume.models import gguf_config, hf_config
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.norm import Norm
from relume.models.conventions import GGUF, hf_convention, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.metadata import MAX_LAYERS, Metadata
from relume.models.weights import Weights

DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}
_MOE_DEFAULTS = {"num_key_value_heads": 4, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QKV_BIAS = frozenset({"qkv"})


def qwen2_from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS)
    config = hf_config.read_decoder(settings, "qwen2", _attention(settings), hf_config.read_dense(settings))
    return take_decoder(config, weights, replace(hf_convention(settings), biases=_QKV_BIAS))


def qwen3_from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults({**DEFAULTS, "head_dim": 128})
    attention = _normed(_attention(settings), hf_config.read_norm(settings))
    config = hf_config.read_decoder(settings, "qwen3", attention, hf_config.read_dense(settings))
    return take_decoder(config, weights, hf_convention(settings))


def qwen3_moe_from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS | _MOE_DEFAULTS)
    attention = _normed(_attention(settings, all_slide=True), hf_config.read_norm(settings))
    dense = hf_config.read_dense(settings)
    experts = hf_config.read_experts(settings, "moe_intermediate_size", settings.flag("norm_topk_prob", False))
    step = settings.count("decoder_sparse_step", MAX_LAYERS, 1)
    only_dense = settings.counts("mlp_only_layers", MAX_LAYERS) if "mlp_only_layers" in settings else []
    feed_forwards = [
        dense[index] if index in only_dense or (index + 1) % step else experts[index] for index in range(len(dense))
    ]
    config = hf_config.read_decoder(settings, "qwen3_moe", attention, feed_forwards)
    return take_decoder(config, weights, hf_convention(settings))


def qwen2_from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    attention = gguf_config.read_attention(keys, weights)
    config = gguf_config.read_decoder(keys, weights, "qwen2", attention, gguf_config.read_feed_forwards(keys))
    return take_decoder(config, weights, replace(GGUF, biases=_QKV_BIAS))


def qwen3_from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    attention = _normed(gguf_config.read_attention(keys, weights), gguf_config.read_norm(keys))
    config = gguf_config.read_decoder(keys, weights, "qwen3", attention, gguf_config.read_feed_forwards(keys))
    return take_decoder(config, weights, GGUF)


def qwen3_moe_from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    return replace(qwen3_from_gguf(keys, weights), architecture="qwen3_moe")


def _attention(settings: Metadata, all_slide: bool = False) -> list[SelfAttention]:
    attention = hf_config.read_attention(settings)
    if not settings.flag("use_sliding_window", False):
        return attention
    first = 0 if all_slide else settings.count("max_window_layers", MAX_LAYERS, 28, least=0)
    return hf_config.with_windows(settings, attention, [index >= first for index in range(len(attention))])


def _normed(attention: list[SelfAttention], norm: Norm) -> list[SelfAttention]:
    return [replace(each, head_norm=norm) for each in attention]


MODEL_TYPES = {"qwen2": qwen2_from_hf, "qwen3": qwen3_from_hf, "qwen3_moe": qwen3_moe_from_hf}
ARCHITECTURES = {
    "qwen2": qwen2_from_gguf,
    "qwen2vl": qwen2_from_gguf,
    "qwen3": qwen3_from_gguf,
    "qwen3moe": qwen3_moe_from_gguf,
}
