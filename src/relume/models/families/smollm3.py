"""SmolLM3: Llama with no rope in every fourth layer."""

from relume.models import gguf_config, hf_config
from relume.models.config import DecoderConfig
from relume.models.layout import INTERLEAVED_GGUF, hf_layout, take_decoder
from relume.models.settings import MAX_LAYERS, Settings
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


def from_hf(settings: Settings, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS)
    config = hf_config.read_config(settings, "smollm3")
    if "no_rope_layers" in settings:
        roped = settings.flags("no_rope_layers", len(config.layers), off=0, on=1)  # despite its name, 1 means rope
    else:
        roped = _roped(config, settings.count("no_rope_layer_interval", MAX_LAYERS, _PERIOD))
    if settings.flag("use_sliding_window", False):
        config = config.with_layers(window=hf_config.read_windows(settings, [not rope for rope in roped]))
    return take_decoder(_with_ropes(config, roped), weights, hf_layout(settings))


def from_gguf(keys: Settings, weights: Weights) -> DecoderConfig:
    config = gguf_config.read_config(keys, weights, "smollm3")
    return take_decoder(_with_ropes(config, _roped(config, _PERIOD)), weights, INTERLEAVED_GGUF)


def _roped(config: DecoderConfig, period: int) -> list[bool]:
    return [(index + 1) % period != 0 for index in range(len(config.layers))]


def _with_ropes(config: DecoderConfig, roped: list[bool]) -> DecoderConfig:
    return config.with_layers(rope=[0 if rope else None for rope in roped])
