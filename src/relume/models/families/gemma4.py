"""Gemma 4: sliding layers between full ones, whose heads are twice as large and may take their values from their keys.

E2B and E4B add per-layer embeddings, and their last layers read earlier layers' caches. The 26B has experts.
"""

from collections.abc import Sequence
from dataclasses import replace

from relume.models import hf_config
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.dense_with_experts import DenseWithExperts
from relume.models.blocks.experts import Experts
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.layer_embeddings import LayerEmbeddings
from relume.models.blocks.router import Router
from relume.models.conventions import hf_convention, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.families import gemma2
from relume.models.families.gemma4_layers import as_gemma4, sharing_caches
from relume.models.metadata import MAX_CONTEXT, MAX_EXPERTS, MAX_HEAD_SIZE, MAX_WIDTH, Metadata
from relume.models.rope_config import proportional_rope
from relume.models.stack import all_but_every
from relume.models.weights import Weights

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
DEFAULTS = gemma2.DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30, "rope_parameters": _ROPES}
_OWN_DEFAULTS = {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256}
_UNIFIED_DEFAULTS = {"max_position_embeddings": 262144, "sliding_window": 1024, "use_bidirectional_attention": "vision"}
NAMES = gemma2.HF_NAMES | {
    "layer_output_scale.weight": "layer_scalar",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    **{f"ffn_{role}_exps.weight": f"experts.{role}_proj" for role in ("gate", "up", "down")},
    **{f"ffn_{role}.{{}}": f"experts.{{}}.{role}_proj" for role in ("gate", "up", "down")},
}


def from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    return _take(settings.with_defaults(DEFAULTS | _OWN_DEFAULTS), weights)


def unified_from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    return _take(settings.with_defaults(DEFAULTS | _UNIFIED_DEFAULTS), weights)


def _take(settings: Metadata, weights: Weights) -> DecoderConfig:
    weights.discard_under(
        *(f"model.{part}." for part in ("audio_tower", "embed_audio", "embed_vision", "vision_embedder"))
    )
    weights.rename("model.language_model.", "model.")  # a text model that was cut out of the whole keeps its names
    convention = hf_convention(settings).with_names(NAMES)
    attention = sharing_caches(read_attention(settings), settings, "num_kv_shared_layers", weights, convention)
    dense = hf_config.read_dense(settings, "hidden_activation")
    if settings.flag("use_double_wide_mlp", False):
        wide = replace(dense[0], inner_width=2 * dense[0].inner_width)
        dense = [dense[0] if mixer.cache_source is None else wide for mixer in attention]
    feed_forwards = _with_experts(settings, dense) if settings.flag("enable_moe_block", False) else dense
    config = hf_config.read_decoder(settings, "gemma4", attention, feed_forwards)
    size = settings.count("hidden_size_per_layer_input", MAX_WIDTH, 0, least=0)
    embeddings = LayerEmbeddings(size, config.output_norm, dense[0].activation) if size else None
    return take_decoder(as_gemma4(config, settings, embeddings), weights, convention)


def read_attention(settings: Metadata) -> list[SelfAttention]:
    settings.refuse("use_bidirectional_attention", unless="vision")
    layers, norm = hf_config.count_layers(settings), hf_config.read_norm(settings)
    sliding = all_but_every(6, layers)
    if "layer_types" in settings:
        sliding = settings.flags("layer_types", layers, off="full_attention", on="sliding_attention")
    sliding[-1] = False  # as transformers insists
    blocks = [_attention(settings, index, slides) for index, slides in enumerate(sliding)]
    return [replace(each, scale=1.0, head_norm=norm, value_norm=replace(norm, weighted=False)) for each in blocks]


def _attention(settings: Metadata, layer: int, slides: bool) -> SelfAttention:
    settings = settings.with_values(**_own_sizes(settings, layer, slides))
    kind = "sliding_attention" if slides else "full_attention"
    rope = settings.section("rope_parameters").section(kind)
    if rope.get("rope_type") == "proportional":
        block = hf_config.read_attention(settings.with_values(rope_parameters=None))[0]
        block = replace(block, rope=proportional_rope(rope, block.head_size))
    else:
        block = hf_config.read_attention(settings, layer_type=kind)[0]
    if slides:
        window = settings.count("sliding_window", MAX_CONTEXT)
        return replace(block, window=window, sees_ahead="use_bidirectional_attention" in settings)
    return replace(block, values_from="keys" if settings.flag("attention_k_eq_v", False) else "own", sees_ahead=False)


def _own_sizes(settings: Metadata, layer: int, slides: bool) -> dict[str, object]:
    """What a layer has in place of the config's sizes: newer configs list that by layer."""
    sizes = ("head_dim", "num_key_value_heads")
    if "per_layer_config" in settings:
        by_layer = settings.section("per_layer_config")
        key = next((key for key in settings.get("per_layer_config") if key.lstrip("0") == str(layer or "")), "")
        own = by_layer.section(key)
        own.refuse_all_but(sizes)
        return {size: own.get(size) for size in sizes if size in own}
    if slides:
        return {}
    fewer_heads = settings.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in settings
    heads = settings.get("num_global_key_value_heads" if fewer_heads else "num_key_value_heads")
    return {"head_dim": settings.count("global_head_dim", MAX_HEAD_SIZE, 512), "num_key_value_heads": heads}


def _with_experts(settings: Metadata, dense: Sequence[Dense]) -> list[DenseWithExperts]:
    count = settings.count("num_experts", MAX_EXPERTS)
    inner = settings.count("moe_intermediate_size", MAX_WIDTH, settings.get("expert_intermediate_size"))
    used, router = settings.count("top_k_experts", count), Router(learned_scales=True)
    experts = Experts(count, used, inner, dense[0].activation, router=router)
    return [DenseWithExperts(each, experts, hf_config.read_norm(settings)) for each in dense]


MODEL_TYPES = {"gemma4_text": from_hf, "gemma4_unified_text": unified_from_hf}
