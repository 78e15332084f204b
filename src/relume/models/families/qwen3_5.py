"""Qwen3.5, also sold as 3.6 and 3.8: three layers of Gated DeltaNet to one of gated attention, dense or with experts.

The block that drafts further tokens (MTP) loads apart, by `qwen3_5_head.py`.
"""

from collections.abc import Sequence
from dataclasses import replace

from relume.models import hf_config
from relume.models.blocks.block import FeedForward, Mixer
from relume.models.blocks.delta_net import DeltaNet
from relume.models.blocks.feed_forward import Dense
from relume.models.conventions import Convention, hf_convention, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.metadata import MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, MAX_TAPS, MAX_WIDTH, Metadata
from relume.models.stack import all_but_every
from relume.models.weights import Weights

DEFAULTS = {"vocab_size": 248320, "max_position_embeddings": 32768, "num_attention_heads": 16, "head_dim": 256}
DEFAULTS |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
_DENSE_DEFAULTS = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "num_key_value_heads": 4}
_MOE_DEFAULTS = {"hidden_size": 2048, "moe_intermediate_size": 512, "num_hidden_layers": 40, "num_key_value_heads": 2}
_MOE_DEFAULTS |= {"num_experts": 256, "num_experts_per_tok": 8}
ROPE_DEFAULTS = {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a_log": "linear_attn.A_log",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}


def dense_from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS | _DENSE_DEFAULTS | ROPE_DEFAULTS)
    return _take(settings, weights, "qwen3_5", hf_config.read_dense(settings))


def moe_from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS | _MOE_DEFAULTS | ROPE_DEFAULTS)
    settings.refuse("norm_topk_prob", unless=True)
    shared = Dense(settings.count("shared_expert_intermediate_size", MAX_WIDTH, 512))
    experts = hf_config.read_experts(settings, "moe_intermediate_size", renormalise=True)
    return _take(settings, weights, "qwen3_5_moe", [replace(each, shared=shared) for each in experts])


def _take(settings: Metadata, weights: Weights, name: str, feed_forwards: Sequence[FeedForward]) -> DecoderConfig:
    settings.refuse("hidden_act", unless="silu")
    settings.refuse("attn_output_gate", unless=True)
    settings.choice("output_gate_type", {"swish": "silu", "silu": "silu"}, "silu")
    config = hf_config.read_decoder(settings, name, read_mixers(settings), feed_forwards)
    weights.discard_under("mtp.", "model.mtp.")
    weights.rename("model.language_model.", "model.")  # a text model that was cut out of the whole keeps its names
    return take_decoder(config, weights, convention(settings))


def convention(settings: Metadata) -> Convention:
    return replace(hf_convention(settings).with_names(_NAMES), norm_offset=1.0)


def read_mixers(settings: Metadata) -> list[Mixer]:
    norm, layers = hf_config.read_norm(settings), hf_config.count_layers(settings)
    key_heads, value_heads = (settings.count(f"linear_num_{kind}_heads", MAX_HEADS) for kind in ("key", "value"))
    if value_heads % key_heads:
        raise settings.invalid("linear_num_key_heads", f"a divisor of the {value_heads} value heads")
    key_size, value_size = (settings.count(f"linear_{kind}_head_dim", MAX_HEAD_SIZE, 128) for kind in ("key", "value"))
    taps = settings.count("linear_conv_kernel_dim", MAX_TAPS, 4, least=2)
    delta_net = DeltaNet(key_heads, value_heads, key_size, value_size, taps, norm.epsilon)
    attention = hf_config.read_attention(settings, partial_rope=True, interleaved_axes=True)[0]
    attention = replace(attention, head_norm=norm, gated=True)
    if "layer_types" in settings:
        recurrent = settings.flags("layer_types", layers, off="full_attention", on="linear_attention")
    else:
        recurrent = all_but_every(settings.count("full_attention_interval", MAX_LAYERS, 4), layers)
    return [delta_net if each else attention for each in recurrent]


MODEL_TYPES = {"qwen3_5_moe_text": moe_from_hf, "qwen3_5_text": dense_from_hf}
