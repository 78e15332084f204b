"""Phi-3 and Phi-4: fused matrices, LongRoPE, and a rope that may cover only part of a head."""

from relume.models import gguf_config, hf_config
from relume.models.conventions import GGUF, hf_convention, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.metadata import Metadata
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


def from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS)
    attention = hf_config.read_attention(settings, partial_rope=True)
    attention = hf_config.with_windows(settings, attention, [True] * len(attention))
    config = hf_config.read_decoder(settings, "phi3", attention, hf_config.read_dense(settings))
    return take_decoder(config, weights, hf_convention(settings))


def from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    attention = gguf_config.read_attention(keys, weights)
    config = gguf_config.read_decoder(keys, weights, "phi3", attention, gguf_config.read_feed_forwards(keys))
    return take_decoder(config, weights, GGUF)


MODEL_TYPES = {"phi3": from_hf}
ARCHITECTURES = {"phi3": from_gguf}
