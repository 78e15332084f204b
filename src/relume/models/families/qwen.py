"""Qwen2 and 2.5: biases on Q, K and V. Qwen3: a norm on each head instead. Qwen3-MoE: that with experts."""

from dataclasses import replace

from relume.models import gguf_config, hf_config
from relume.models.config import DecoderConfig
from relume.models.layout import GGUF, hf_layout, take_decoder
from relume.models.settings import MAX_LAYERS, MAX_WIDTH, Settings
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
_QKV_BIAS = frozenset({"qkv"})


def qwen2_from_hf(settings: Settings, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS)
    return take_decoder(_read_config(settings, "qwen2"), weights, replace(hf_layout(settings), biases=_QKV_BIAS))


def qwen3_from_hf(settings: Settings, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults({**DEFAULTS, "head_dim": 128})
    return take_decoder(replace(_read_config(settings, "qwen3"), head_norms=True), weights, hf_layout(settings))


def qwen3_moe_from_hf(settings: Settings, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults({**DEFAULTS, "num_key_value_heads": 4, "num_experts_per_tok": 8})
    config = replace(_read_config(settings, "qwen3_moe", all_slide=True), head_norms=True)
    mixture = hf_config.read_mixture(settings, settings.flag("norm_topk_prob", False))
    inner = settings.count("moe_intermediate_size", MAX_WIDTH, 768)
    step = settings.count("decoder_sparse_step", MAX_LAYERS, 1)
    dense = settings.counts("mlp_only_layers", MAX_LAYERS) if "mlp_only_layers" in settings else []
    layers = tuple(
        layer if index in dense or (index + 1) % step else replace(layer, mixture=mixture, inner_width=inner)
        for index, layer in enumerate(config.layers)
    )
    return take_decoder(replace(config, layers=layers), weights, hf_layout(settings))


def qwen2_from_gguf(keys: Settings, weights: Weights) -> DecoderConfig:
    return take_decoder(gguf_config.read_config(keys, weights, "qwen2"), weights, replace(GGUF, biases=_QKV_BIAS))


def qwen3_from_gguf(keys: Settings, weights: Weights) -> DecoderConfig:
    return take_decoder(replace(gguf_config.read_config(keys, weights, "qwen3"), head_norms=True), weights, GGUF)


def qwen3_moe_from_gguf(keys: Settings, weights: Weights) -> DecoderConfig:
    return take_decoder(replace(gguf_config.read_config(keys, weights, "qwen3_moe"), head_norms=True), weights, GGUF)


def _read_config(settings: Settings, architecture: str, all_slide: bool = False) -> DecoderConfig:
    config = hf_config.read_config(settings, architecture)
    if not settings.flag("use_sliding_window", False):
        return config
    first = 0 if all_slide else settings.count("max_window_layers", MAX_LAYERS, 28, least=0)
    sliding = [index >= first for index in range(len(config.layers))]
    return config.with_layers(window=hf_config.read_windows(settings, sliding))
