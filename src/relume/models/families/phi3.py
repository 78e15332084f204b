"""Phi-3 and Phi-4: fused matrices, LongRoPE, and a rope that may cover only part of a head."""

from relume.models import gguf_config, hf_config
from relume.models.config import DecoderConfig
from relume.models.layout import GGUF, hf_layout, take_decoder
from relume.models.settings import Settings
from relume.models.weights import Weights

DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def from_hf(settings: Settings, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS)
    config = hf_config.read_config(settings, "phi3", partial_rope=True)
    config = config.with_layers(window=hf_config.read_windows(settings, [True] * len(config.layers)))
    return take_decoder(config, weights, hf_layout(settings))


def from_gguf(keys: Settings, weights: Weights) -> DecoderConfig:
    return take_decoder(gguf_config.read_config(keys, weights, "phi3"), weights, GGUF)
