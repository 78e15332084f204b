"""Liquid's LFM2, 2.5 and 3: short convolutions, with attention in some layers. LFM2 also comes with experts.

LFM3 adds windows, a gate for each head and a norm after each branch.
"""

from collections.abc import Sequence
from dataclasses import replace

from relume.models import hf_config
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.block import FeedForward, Mixer
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.router import Router
from relume.models.blocks.short_conv import ShortConv
from relume.models.conventions import Convention, hf_convention, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.families.hybrid_config import layer_kinds
from relume.models.metadata import MAX_CONTEXT, MAX_LAYERS, MAX_TAPS, MAX_WIDTH, Metadata
from relume.models.rope_config import proportional_rope
from relume.models.weights import Weights

_CONV, _FULL, _SLIDING = "conv", "full_attention", "sliding_attention"

_DEFAULTS = {"vocab_size": 65536, "hidden_size": 2560, "num_hidden_layers": 32, "max_position_embeddings": 128000}
_DEFAULTS |= {"num_attention_heads": 32, "num_key_value_heads": 8, "conv_L_cache": 3, "tie_word_embeddings": True}
_MOE_DEFAULTS = {"hidden_size": 2048, "intermediate_size": 7168, "moe_intermediate_size": 1792}
_MOE_DEFAULTS |= {"num_experts": 32, "num_experts_per_tok": 4}
_LFM3_DEFAULTS = {"vocab_size": 128000, "hidden_size": 2048, "intermediate_size": 7680, "num_hidden_layers": 24}
_LFM3_DEFAULTS |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}
_LFM3_DEFAULTS |= {"conv_L_cache": 7, "sliding_window": 256}
_LFM3_ROPES = {
    _SLIDING: {"rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}
_NAMES = {
    "output_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "shortconv": "conv",
    "post_attention_norm": "post_operator_norm",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
    "post_ffw_norm": "post_ffn_norm",
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    "ffn_gate.{}": "feed_forward.experts.{}.w1",
    "ffn_up.{}": "feed_forward.experts.{}.w3",
    "ffn_down.{}": "feed_forward.experts.{}.w2",
    "ffn_gate_up_exps.weight": "feed_forward.experts.gate_up_proj",
    **{f"ffn_{role}_exps.weight": f"feed_forward.experts.{role}_proj" for role in ("gate", "up", "down")},
}
_LFM2_NAMES = {
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
}


def lfm2_from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = _in_common_keys(settings.with_defaults(_DEFAULTS))
    # The config's `intermediate_size` is only where a formula starts, on which its readers disagree.
    dense = Dense(weights.height("model.layers.0.feed_forward.w1.weight", MAX_WIDTH))
    return _take_lfm2(settings, weights, "lfm2", [dense] * hf_config.count_layers(settings))


def moe_from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = _in_common_keys(settings.with_defaults(_DEFAULTS | _MOE_DEFAULTS))
    preferences, scale = settings.flag("use_expert_bias", True), settings.number("routed_scaling_factor", 1)
    router = Router(sigmoid=True, preferences=preferences, scale=scale)
    experts = hf_config.read_experts(settings, "moe_intermediate_size", settings.flag("norm_topk_prob", True))
    dense = hf_config.read_dense(settings)[: settings.count("num_dense_layers", MAX_LAYERS, 2, least=0)]
    routed = [replace(each, router=router) for each in experts[len(dense) :]]
    return _take_lfm2(settings, weights, "lfm2_moe", [*dense, *routed])


def lfm3_from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = _in_common_keys(settings.with_defaults(_DEFAULTS | _LFM3_DEFAULTS))
    layers = hf_config.count_layers(settings)
    usual = [(_SLIDING if index else _CONV, _CONV, _FULL, _CONV)[index % 4] for index in range(layers)]
    settings = settings.with_values(
        layer_types=settings.get("layer_types", usual), rope_parameters=settings.get("rope_parameters", _LFM3_ROPES)
    )
    kinds = layer_kinds(settings, "layer_types", {kind: kind for kind in (_CONV, _FULL, _SLIDING)}, layers)
    mixers: dict[str, Mixer] = {
        kind: _short_conv(settings) if kind == _CONV else _lfm3_attention(settings, kind) for kind in sorted(set(kinds))
    }
    config = hf_config.read_decoder(settings, "lfm3", [mixers[kind] for kind in kinds], hf_config.read_dense(settings))
    if settings.flag("use_sandwich_norm", True):
        config = replace(config, stack=config.stack.with_layers(branch_norm=hf_config.read_norm(settings)))
    resaved = any(f"model.layers.{index}.self_attn.g_proj.weight" in weights for index in range(layers))
    gate = "self_attn.g_proj" if resaved else "self_attn.gate_proj"
    return take_decoder(config, weights, _convention(settings).with_names({"attn_gate": gate}))


def _in_common_keys(settings: Metadata) -> Metadata:
    settings.refuse("hidden_act", unless="silu")
    tied = settings.flag("tie_embedding" if "tie_embedding" in settings else "tie_word_embeddings", True)
    return settings.with_values(rms_norm_eps=settings.number("norm_eps", 1e-5), tie_word_embeddings=tied)


def _take_lfm2(settings: Metadata, weights: Weights, name: str, feed_forwards: Sequence[FeedForward]) -> DecoderConfig:
    settings, layers = settings.with_defaults({"rope_theta": 1e6}), len(feed_forwards)
    if "layer_types" in settings or "full_attn_idxs" not in settings:
        settings = settings.with_values(layer_types=settings.get("layer_types", [_FULL] * layers))
        attends = settings.flags("layer_types", layers, off=_CONV, on=_FULL)
    else:
        attends = [index in settings.counts("full_attn_idxs", MAX_LAYERS) for index in range(layers)]
    attention = replace(hf_config.read_attention(settings)[0], head_norm=hf_config.read_norm(settings))
    mixers: list[Mixer] = [attention if each else _short_conv(settings) for each in attends]
    config = hf_config.read_decoder(settings, name, mixers, feed_forwards)
    return take_decoder(config, weights, _convention(settings).with_names(_LFM2_NAMES))


def _lfm3_attention(settings: Metadata, kind: str) -> SelfAttention:
    rope = hf_config.rope_parameters(settings, kind)
    if rope.get("rope_type") in ("default", "proportional"):  # Liquid's own code means the second by the first
        attention = hf_config.read_attention(settings.with_values(rope_parameters=None, rope_scaling=None))[0]
        attention = replace(attention, rope=proportional_rope(rope, attention.head_size))
    else:
        attention = hf_config.read_attention(settings, layer_type=kind)[0]
    window = settings.count("sliding_window", MAX_CONTEXT) if kind == _SLIDING else 0
    gated = settings.flag("use_attention_gate", True)
    return replace(attention, window=window, head_norm=hf_config.read_norm(settings), head_gated=gated)


def _short_conv(settings: Metadata) -> ShortConv:
    width, taps = settings.count("hidden_size", MAX_WIDTH), settings.count("conv_L_cache", MAX_TAPS, least=2)
    return ShortConv(width, taps, settings.flag("conv_bias", False))


def _convention(settings: Metadata) -> Convention:
    convention = hf_convention(settings).with_names(_NAMES)
    biases = {"conv_input", "conv_output"} if settings.flag("conv_bias", False) else set()
    return replace(convention, biases=convention.biases | biases)


MODEL_TYPES = {"lfm2": lfm2_from_hf, "lfm2_moe": moe_from_hf, "lfm3": lfm3_from_hf}
