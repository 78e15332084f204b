"""Granite: Llama with constant factors on embeddings, attention scores, branches and logits.

Granite 4 may have Mamba-2 in place of attention, no rope, and experts beside its dense network.
"""

from collections.abc import Sequence
from dataclasses import replace

from relume.models import hf_config
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.block import FeedForward, Mixer
from relume.models.blocks.experts import Experts
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.mamba2 import Mamba2
from relume.models.conventions import Convention, hf_convention, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.families import hybrid_config, llama
from relume.models.metadata import MAX_EXPERTS, MAX_HEAD_SIZE, MAX_HEADS, MAX_TAPS, MAX_WIDTH, Metadata
from relume.models.weights import Weights

_KINDS = {"mamba": "mamba", "linear_attention": "mamba", "attention": "attention", "full_attention": "attention"}
_HYBRID_DEFAULTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_HYBRID_NAMES = {
    **hybrid_config.mamba_names("mamba"),
    **dict.fromkeys(("ffn_gate_up", "ffn_gate_up_shexp"), "shared_mlp.input_linear"),
    **dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear"),
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_gate_up_exps.weight": "block_sparse_moe.input_linear.weight",
    "ffn_down_exps.weight": "block_sparse_moe.output_linear.weight",
}
_RESAVED_NAMES = {
    "ffn_gate_inp": "block_sparse_moe.router",
    "ffn_gate_up_exps.weight": "block_sparse_moe.experts.gate_up_proj",
    "ffn_down_exps.weight": "block_sparse_moe.experts.down_proj",
}


def from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(llama.DEFAULTS)
    config = _decoder_from_hf(settings, "granite", _attention(settings), hf_config.read_dense(settings))
    return take_decoder(config, weights, hf_convention(settings))


def hybrid_from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(llama.DEFAULTS | _HYBRID_DEFAULTS)
    settings.refuse("hidden_act", unless="silu")
    attention = _attention(settings)[0]
    if not settings.choice("position_embedding_type", {"rope": True, "nope": False}, "nope"):
        attention = replace(attention, rope=None)
    layers = hf_config.count_layers(settings)
    listed = settings.get("layer_types", settings.get("layers_block_type", ["mamba"] * layers))
    kinds = hybrid_config.layer_kinds(settings.with_values(layer_types=listed), "layer_types", _KINDS, layers)
    mixers: list[Mixer] = [_mamba(settings) if kind == "mamba" else attention for kind in kinds]
    dense = Dense(settings.count("shared_intermediate_size", MAX_WIDTH, 1024))
    feed_forwards: Sequence[FeedForward] = [dense] * layers
    if settings.count("num_local_experts", MAX_EXPERTS, least=0):
        feed_forwards = _beside(dense, hf_config.read_experts(settings, "intermediate_size", renormalise=True))
    config = _decoder_from_hf(settings, "granitemoehybrid", mixers, feed_forwards)
    return take_decoder(config, weights, _hybrid_convention(settings, weights))


def _attention(settings: Metadata) -> list[SelfAttention]:
    scale = settings.number("attention_multiplier", 1)
    return [replace(each, scale=scale) for each in hf_config.read_attention(settings)]


def _mamba(settings: Metadata) -> Mamba2:
    heads = settings.count("mamba_n_heads", MAX_HEADS, 128)
    inner_width = settings.number("mamba_expand", 2) * settings.count("hidden_size", MAX_WIDTH)
    if inner_width % heads or inner_width > heads * MAX_HEAD_SIZE:
        raise settings.invalid("mamba_n_heads", f"a count that parts the {inner_width:g} inner columns into heads")
    return Mamba2(
        heads,
        head_size=int(inner_width) // heads,
        state_size=settings.count("mamba_d_state", MAX_HEAD_SIZE, 256),
        groups=hybrid_config.count_groups(settings, "mamba_n_groups", heads, 1),
        taps=settings.count("mamba_d_conv", MAX_TAPS, 4, least=2),
        norm_epsilon=hf_config.read_norm(settings).epsilon,
        taps_have_bias=settings.flag("mamba_conv_bias", True),
        least_step=hybrid_config.least_step(settings),
    )


def _beside(shared: Dense, experts: Sequence[Experts]) -> list[Experts]:
    return [replace(each, shared=shared, shared_has_gate=False) for each in experts]


def _hybrid_convention(settings: Metadata, weights: Weights) -> Convention:
    convention = hf_convention(settings).with_names(_HYBRID_NAMES)
    if "model.layers.0.block_sparse_moe.router.weight" in weights:
        convention = convention.with_names(_RESAVED_NAMES)
    biases = {"mamba_input", "mamba_output"} if settings.flag("mamba_proj_bias", False) else set()
    return replace(convention, biases=convention.biases | biases)


def _decoder_from_hf(
    settings: Metadata, name: str, mixers: Sequence[Mixer], feed_forwards: Sequence[FeedForward]
) -> DecoderConfig:
    config = hf_config.read_decoder(settings, name, mixers, feed_forwards)
    return replace(
        config,
        embedding_scale=settings.number("embedding_multiplier", 1),
        stack=config.stack.with_layers(branch_scale=settings.number("residual_multiplier", 1)),
        logit_scale=1 / settings.number("logits_scaling", 1),
    )


MODEL_TYPES = {"granite": from_hf, "granitemoehybrid": hybrid_from_hf}
