"""Llama 2 and 3, and all that is published in their shape, such as SmolLM2."""

from relume.models import gguf_config, hf_config
from relume.models.conventions import INTERLEAVED_GGUF, hf_convention, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.metadata import Metadata
from relume.models.weights import Weights

# transformers' defaults: a `text_config` leaves out the keys that equal them.
DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


def from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS)
    attention = hf_config.read_attention(settings)
    config = hf_config.read_decoder(settings, "llama", attention, hf_config.read_dense(settings))
    return take_decoder(config, weights, hf_convention(settings))


def from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    """Also Mistral and Mixtral, which GGUF files call llama."""
    attention = gguf_config.read_attention(keys, weights)
    config = gguf_config.read_decoder(keys, weights, "llama", attention, gguf_config.read_feed_forwards(keys))
    return take_decoder(config, weights, INTERLEAVED_GGUF)


MODEL_TYPES = {"llama": from_hf}
ARCHITECTURES = {"llama": from_gguf}
