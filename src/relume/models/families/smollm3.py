"""SmolLM3: Llama with no rope in every fourth layer."""

from dataclasses import replace

from relume.models import gguf_config, hf_config
from relume.models.blocks.attention import SelfAttention
from relume.models.conventions import INTERLEAVED_GGUF, hf_convention, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.metadata import MAX_LAYERS, Metadata
from relume.models.stack import all_but_every
from relume.models.weights import Weights

DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}
_PERIOD = 4


def from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS)
    attention = hf_config.read_attention(settings)
    if "no_rope_layers" in settings:
        roped = settings.flags("no_rope_layers", len(attention), off=0, on=1)  # despite its name, 1 means rope
    else:
        roped = all_but_every(settings.count("no_rope_layer_interval", MAX_LAYERS, _PERIOD), len(attention))
    if settings.flag("use_sliding_window", False):
        attention = hf_config.with_windows(settings, attention, [not rope for rope in roped])
    config = hf_config.read_decoder(settings, "smollm3", _with_ropes(attention, roped), hf_config.read_dense(settings))
    return take_decoder(config, weights, hf_convention(settings))


def from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    attention = gguf_config.read_attention(keys, weights)
    attention = _with_ropes(attention, all_but_every(_PERIOD, len(attention)))
    config = gguf_config.read_decoder(keys, weights, "smollm3", attention, gguf_config.read_feed_forwards(keys))
    return take_decoder(config, weights, INTERLEAVED_GGUF)


def _with_ropes(attention: list[SelfAttention], roped: list[bool]) -> list[SelfAttention]:
    return [each if keeps else replace(each, rope=None) for each, keeps in zip(attention, roped, strict=True)]


MODEL_TYPES = {"smollm3": from_hf}
ARCHITECTURES = {"smollm3": from_gguf}
