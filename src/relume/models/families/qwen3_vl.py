"""Qwen3-VL's decoder: Qwen3, dense or with experts, whose rope deals its pairs out to a picture's axes in turn.

Its first layers each get more of what the tower saw (DeepStack).
"""

from collections.abc import Sequence
from dataclasses import replace

from relume.models import gguf_config, hf_config
from relume.models.blocks.block import FeedForward
from relume.models.blocks.transposed_experts import MaybeTransposedExperts
from relume.models.conventions import GGUF, hf_convention, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.families import qwen
from relume.models.metadata import MAX_EXPERTS, MAX_LAYERS, MAX_WIDTH, Metadata
from relume.models.weights import Weights

_SECTIONS = [24, 20, 20]
_DEFAULTS = {**qwen.DEFAULTS, "max_position_embeddings": 128000, "rope_theta": 500000.0, "mrope_section": _SECTIONS}
_MOE_DEFAULTS = {"hidden_size": 2048, "intermediate_size": 5632, "moe_intermediate_size": 1408, "num_hidden_layers": 24}
_MOE_DEFAULTS |= {"num_attention_heads": 16, "num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4}
_TAPS = "deepstack_visual_indexes"


def dense_from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults({**_DEFAULTS, "head_dim": 128})
    return _take_hf(settings, weights, "qwen3_vl", hf_config.read_dense(settings))


def moe_from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(_DEFAULTS | _MOE_DEFAULTS)
    settings.refuse("norm_topk_prob", unless=True)
    plain = hf_config.read_experts(settings, "moe_intermediate_size", renormalise=True)[0]
    experts = MaybeTransposedExperts(plain.count, plain.used, plain.inner_width, plain.activation)
    step = settings.count("decoder_sparse_step", MAX_LAYERS, 1)
    only_dense = settings.counts("mlp_only_layers", MAX_LAYERS) if "mlp_only_layers" in settings else []
    feed_forwards = [
        dense if index in only_dense or (index + 1) % step else experts
        for index, dense in enumerate(hf_config.read_dense(settings))
    ]
    return _take_hf(settings, weights, "qwen3_vl_moe", feed_forwards)


def _take_hf(settings: Metadata, weights: Weights, name: str, feed_forwards: Sequence[FeedForward]) -> DecoderConfig:
    norm = hf_config.read_norm(settings)
    attention = [replace(each, head_norm=norm) for each in hf_config.read_attention(settings, interleaved_axes=True)]
    config = hf_config.read_decoder(settings, name, attention, feed_forwards)
    if "vision_config" in settings:
        vision = settings.section("vision_config").with_defaults({_TAPS: [8, 16, 24]})
        if (taps := len(vision.counts(_TAPS, MAX_LAYERS))) >= len(attention):
            raise vision.invalid(_TAPS, f"fewer of them than the decoder's {len(attention)} layers")
        config = replace(config, deep_pictures=taps)
    weights.rename("model.language_model.", "model.")  # a text model that was cut out of the whole keeps its names
    return take_decoder(config, weights, hf_convention(settings))


def from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    keys, norm = _as_llama_cpp_has_them(keys, weights), gguf_config.read_norm(keys)
    attention = gguf_config.read_attention(keys, weights, interleaved_axes=True)
    attention = [replace(each, head_norm=norm) for each in attention]
    name = "qwen3_vl_moe" if keys.count("expert_count", MAX_EXPERTS, 0, least=0) else "qwen3_vl"
    config = gguf_config.read_decoder(keys, weights, name, attention, gguf_config.read_feed_forwards(keys))
    taps = keys.count("n_deepstack_layers", len(attention) - 1, least=0)
    return take_decoder(replace(config, deep_pictures=taps), weights, GGUF)


def _as_llama_cpp_has_them(keys: Metadata, weights: Weights) -> Metadata:
    """Ollama's files hold the tower too, and leave out or respell some keys."""
    weights.discard_under("v.")
    keys.refuse("norm_top_k_prob", unless=True)
    taps = keys.counts(f"vision.{_TAPS}", MAX_LAYERS) if f"vision.{_TAPS}" in keys else []
    sections = keys.get("rope.mrope_section", keys.get("mrope_sections", _SECTIONS))
    defaults = {"n_deepstack_layers": len(taps), "rope.dimension_sections": sections}
    if (stack := "blk.0.ffn_down_exps.weight") in weights:
        defaults["expert_feed_forward_length"] = weights.height(stack, MAX_WIDTH, axis=-1)
    return keys.with_defaults(defaults)


MODEL_TYPES = {"qwen3_vl_moe_text": moe_from_hf, "qwen3_vl_text": dense_from_hf}
ARCHITECTURES = {"qwen3vl": from_gguf, "qwen3vlmoe": from_gguf}
