"""Ministral 3 and Devstral 2: Llama with YaRN, whose queries grow with their position."""

from dataclasses import replace

from relume.models import gguf_config, hf_config
from relume.models.blocks.attention import QueryGrowth, SelfAttention
from relume.models.conventions import INTERLEAVED_GGUF, hf_convention, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.families import mistral
from relume.models.metadata import MAX_CONTEXT, Metadata
from relume.models.rope_config import yarn_scale
from relume.models.weights import Weights
from relume.types.errors import ModelError

_YARN = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_DEFAULTS = {"vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128, "max_position_embeddings": 262144}
_OLLAMA_KEYS = {
    "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
    "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
    "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
    "attention.temperature_scale": "rope.scaling_beta",
}


def from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults({**mistral.DEFAULTS, **_DEFAULTS, "rms_norm_eps": 1e-5, "rope_parameters": _YARN})
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.section(key)
    growth = _growth(rope, "llama_4_scaling_beta", "original_max_position_embeddings")
    plain_yarn = {**settings.get(key, {}), "llama_4_scaling_beta": None, "max_position_embeddings": None}
    attention = hf_config.read_attention(settings.with_values(**{key: plain_yarn}))
    attention = hf_config.with_windows(settings, attention, [True] * len(attention))
    config = hf_config.read_decoder(settings, "ministral3", _growing(attention, growth), hf_config.read_dense(settings))
    return take_decoder(config, weights, hf_convention(settings))


def from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    weights.discard_under("v.", "mm.")  # Ollama's files hold the tower too
    if keys.get("rope.scaling_beta") and "rope.scaling.type" not in keys:  # as Ollama's converter first wrote it
        raise ModelError("This Ministral 3 file lacks its YaRN settings; download the model again, for a newer file.")
    keys.refuse("rope.scaling.mscale", unless=1)
    keys = keys.with_defaults({key: keys.get(alias) for key, alias in _OLLAMA_KEYS.items()})
    growth = _growth(keys, "attention.temperature_scale", "rope.scaling.original_context_length")
    read = {"attention.temperature_scale": None, "rope.scaling.yarn_log_multiplier": None}
    scaling = {"rope.scaling.attn_factor": keys.number("rope.scaling.attn_factor", 1)}
    if keys.get("rope.scaling.type") == "yarn":  # its usual scale is divided by one of this weight
        weight = keys.number("rope.scaling.yarn_log_multiplier", 0, zero=True)
        scaling["rope.scaling.attn_factor"] /= yarn_scale(keys.number("rope.scaling.factor"), weight)
    keys = keys.with_values(**read, **scaling)
    if keys.get("rope.scaling.type") in ("", "default"):  # as Ollama writes Mistral Small 3
        keys = keys.with_values(**{"rope.scaling.type": "none"})
    attention = _growing(gguf_config.read_attention(keys, weights), growth)
    config = gguf_config.read_decoder(keys, weights, "ministral3", attention, gguf_config.read_feed_forwards(keys))
    return take_decoder(config, weights, INTERLEAVED_GGUF)


def _growth(settings: Metadata, rate_key: str, period_key: str) -> QueryGrowth | None:
    rate = settings.number(rate_key, 0, zero=True)
    return QueryGrowth(settings.count(period_key, MAX_CONTEXT), rate) if rate else None


def _growing(attention: list[SelfAttention], growth: QueryGrowth | None) -> list[SelfAttention]:
    return [replace(each, query_growth=growth) for each in attention]


MODEL_TYPES = {"ministral3": from_hf}
ARCHITECTURES = {"mistral3": from_gguf}
