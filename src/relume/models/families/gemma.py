"""Gemma 2 and 3: norms around each branch, scaled embeddings, and sliding layers between global ones."""

from dataclasses import replace

from relume.models import gguf_config, hf_config
from relume.models.config import DecoderConfig, Rope
from relume.models.layout import GGUF, hf_layout, take_decoder
from relume.models.rope import plain_rope, rope_from_hf
from relume.models.settings import MAX_LAYERS, Settings
from relume.models.weights import Weights

DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
GEMMA2_DEFAULTS = {"vocab_size": 256000, "max_position_embeddings": 8192}
GEMMA3_DEFAULTS = {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6}
_SOFTCAPS = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}  # Gemma 2's, in both formats


def gemma2_from_hf(settings: Settings, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS | GEMMA2_DEFAULTS | _SOFTCAPS)
    return _take_hf(_from_hf(settings, "gemma2", period=2), settings, weights)


def gemma3_from_hf(settings: Settings, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS | GEMMA3_DEFAULTS)
    settings.refuse("attn_logit_softcapping")
    config = _from_hf(settings, "gemma3", settings.count("sliding_window_pattern", MAX_LAYERS, 6))
    local = settings.section("rope_parameters").section("sliding_attention")
    local = local.with_defaults({"rope_theta": settings.number("rope_local_base_freq", 10000)})
    rope, _ = rope_from_hf(local, config.head_size, config.context_length)
    return _take_hf(_as_gemma3(config, rope), settings, weights)


def gemma2_from_gguf(keys: Settings, weights: Weights) -> DecoderConfig:
    keys = keys.with_defaults({"attention.sliding_window": 4096, **_SOFTCAPS})
    return take_decoder(_from_gguf(keys, weights, "gemma2", period=2, layers_of_27b=46), weights, GGUF)


def gemma3_from_gguf(keys: Settings, weights: Weights) -> DecoderConfig:
    if "rope.global.freq_base" in keys:  # Ollama's spelling, in files that also state a cap which Gemma 3 has not got
        bases = {"rope.freq_base": "rope.global.freq_base", "rope.freq_base_swa": "rope.local.freq_base"}
        keys = keys.with_defaults({key: keys.get(alias) for key, alias in bases.items()})
        keys = keys.with_values(final_logit_softcapping=0)
    config = _from_gguf(keys, weights, "gemma3", period=6, layers_of_27b=62)
    rope = plain_rope(keys, "rope.freq_base_swa", config.head_size)
    return take_decoder(_as_gemma3(config, rope), weights, GGUF)


def _from_hf(settings: Settings, architecture: str, period: int) -> DecoderConfig:
    config = hf_config.read_config(
        settings, architecture, activation_key="hidden_activation", layer_type="full_attention"
    )
    config = config.with_layers(window=hf_config.read_windows(settings, _sliding(config, period)))
    scale = settings.number("query_pre_attn_scalar", 256) ** -0.5
    return replace(_as_gemma(config, settings), attention_scale=scale)


def _take_hf(config: DecoderConfig, settings: Settings, weights: Weights) -> DecoderConfig:
    # Norm weights are stored less one here; GGUF files have the one added.
    layout = replace(hf_layout(settings), feed_forward_norm="pre_feedforward_layernorm", norm_offset=1.0)
    return take_decoder(config, weights, layout)


def _from_gguf(keys: Settings, weights: Weights, architecture: str, period: int, layers_of_27b: int) -> DecoderConfig:
    config, pattern = gguf_config.read_config(keys, weights, architecture), "attention.sliding_window_pattern"
    if isinstance(keys.get(pattern), list):
        sliding = keys.flags(pattern, len(config.layers))
    else:
        sliding = _sliding(config, keys.count(pattern, MAX_LAYERS, period))
    config = config.with_layers(window=[config.layers[0].window * slides for slides in sliding])
    if len(config.layers) == layers_of_27b and "attention.scale" not in keys:  # that size alone has another scale
        config = replace(config, attention_scale=(config.width / config.heads) ** -0.5)
    return replace(_as_gemma(config, keys), activation="gelu_tanh")


def _sliding(config: DecoderConfig, period: int) -> list[bool]:
    return [(index + 1) % period != 0 for index in range(len(config.layers))]


def _as_gemma(config: DecoderConfig, settings: Settings) -> DecoderConfig:
    scores, logits = (settings.number(key, 0, zero=True) for key in _SOFTCAPS)
    return replace(
        config, post_norms=True, embedding_scale=config.width**0.5, attention_softcap=scores, logit_softcap=logits
    )


def _as_gemma3(config: DecoderConfig, sliding_rope: Rope) -> DecoderConfig:
    config = replace(config, head_norms=True, ropes=(*config.ropes, sliding_rope))
    return config.with_layers(rope=[1 if layer.window else 0 for layer in config.layers])
