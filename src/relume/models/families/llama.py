"""Llama 2 and 3, and all that is published in their shape, such as SmolLM2."""

from relume.models import gguf_config, hf_config
from relume.models.config import DecoderConfig
from relume.models.layout import INTERLEAVED_GGUF, hf_layout, take_decoder
from relume.models.settings import Settings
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


def from_hf(settings: Settings, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS)
    return take_decoder(hf_config.read_config(settings, "llama"), weights, hf_layout(settings))


def from_gguf(keys: Settings, weights: Weights) -> DecoderConfig:
    """Also Mistral and Mixtral, which GGUF files call llama."""
    return take_decoder(gguf_config.read_config(keys, weights, "llama"), weights, INTERLEAVED_GGUF)
