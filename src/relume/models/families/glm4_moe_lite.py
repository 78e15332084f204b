"""GLM-4.7-Flash: latent attention, and experts chosen by sigmoids. Its block that drafts tokens is left unused."""

from dataclasses import replace

from relume.models import gguf_config, hf_config
from relume.models.blocks.experts import Experts
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.latent_attention import LatentAttention
from relume.models.blocks.norm import Norm
from relume.models.blocks.router import Router
from relume.models.conventions import INTERLEAVED_GGUF, hf_convention, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.metadata import MAX_EXPERTS, MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, MAX_WIDTH, Metadata
from relume.models.rope_config import plain_rope
from relume.models.weights import Weights
from relume.types.errors import ModelError

DEFAULTS = {"vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240, "moe_intermediate_size": 1536}
DEFAULTS |= {"num_hidden_layers": 47, "num_attention_heads": 20, "n_routed_experts": 64, "num_experts_per_tok": 4}
DEFAULTS |= {"q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64}
DEFAULTS |= {"v_head_dim": 256, "max_position_embeddings": 202752}
_HF_NAMES = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{role}_shexp": f"mlp.shared_experts.{role}_proj" for role in ("gate", "up", "down")},
}
_LATENT_NORM = Norm(1e-6)  # as in transformers, whatever the config's epsilon is
_SIGMOID = 2  # as a GGUF's `expert_gating_func`


def from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults({**DEFAULTS, "rms_norm_eps": 1e-5})
    for key, usual in {"n_group": 1, "attention_bias": False, "scoring_func": "sigmoid"}.items():
        settings.refuse(key, unless=usual)
    layers, rope = hf_config.count_layers(settings), hf_config.rope_parameters(settings)
    rope.refuse("rope_type" if "rope_type" in rope else "type", unless="default")
    rope.refuse("partial_rotary_factor", unless=1)
    attention = LatentAttention(
        heads=settings.count("num_attention_heads", MAX_HEADS),
        query_rank=settings.count("q_lora_rank", MAX_WIDTH),
        latent_size=settings.count("kv_lora_rank", MAX_HEAD_SIZE),
        plain_size=settings.count("qk_nope_head_dim", MAX_HEAD_SIZE),
        value_size=settings.count("v_head_dim", MAX_HEAD_SIZE),
        rope=plain_rope(rope, "rope_theta", _even(settings, "qk_rope_head_dim")),
        norm=_LATENT_NORM,
    )
    counted = settings.with_values(num_local_experts=settings.count("n_routed_experts", MAX_EXPERTS))
    experts = hf_config.read_experts(counted, "moe_intermediate_size", settings.flag("norm_topk_prob", True))[0]
    shared, scale = settings.count("n_shared_experts", MAX_EXPERTS, 1), settings.number("routed_scaling_factor", 1.8)
    routed = [layer >= settings.count("first_k_dense_replace", layers, 1, least=0) for layer in range(layers)]
    if "mlp_layer_types" in settings:
        routed = settings.flags("mlp_layer_types", layers, off="dense", on="sparse")
    dense = hf_config.read_dense(settings)[0]
    feed_forwards = [_mixture(experts, shared, scale) if each else dense for each in routed]
    config = hf_config.read_decoder(settings, "glm4_moe_lite", [attention] * layers, feed_forwards)
    convention = replace(hf_convention(settings), interleaved=settings.flag("rope_interleave", True))
    _discard_drafting(weights, convention.layer, layers, settings.count("num_nextn_predict_layers", 8, 0, least=0))
    return take_decoder(config, weights, convention.with_names(_HF_NAMES))


def from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    """The architecture is also DeepSeek's, whose softmax, groups of experts and YaRN are refused."""
    blocks = keys.count("block_count", MAX_LAYERS)
    layers = blocks - keys.count("nextn_predict_layers", blocks - 1, 0, least=0)
    _discard_drafting(weights, INTERLEAVED_GGUF.layer, layers, blocks - layers)
    if not any(f"blk.{layer}.exp_probs_b.bias" in weights for layer in range(layers)):
        raise ModelError("Of the 'deepseek2' architecture, Relume runs only GLM-4.7-Flash's kind; use another model.")
    for key, usual in {"expert_group_count": 1, "rope.scaling.type": "none", "expert_gating_func": _SIGMOID}.items():
        keys.refuse(key, unless=usual)
    keys = keys.with_defaults({"expert_weights_norm": False}).with_values(block_count=layers, expert_gating_func=None)
    heads, turned = keys.count("attention.head_count", MAX_HEADS), _even(keys, "rope.dimension_count")
    attention = LatentAttention(  # by its tensors, since Ollama's keys for the heads' sizes mean something else
        heads=heads,
        query_rank=keys.count("attention.q_lora_rank", MAX_WIDTH),
        latent_size=keys.count("attention.kv_lora_rank", MAX_HEAD_SIZE),
        plain_size=max(1, weights.height("blk.0.attn_q_b.weight", MAX_WIDTH) // heads - turned),
        value_size=max(1, weights.height("blk.0.attn_output.weight", MAX_WIDTH, axis=-1) // heads),
        rope=plain_rope(keys, "rope.freq_base", turned),
        norm=_LATENT_NORM,
    )
    shared, scale = keys.count("expert_shared_count", MAX_EXPERTS), keys.number("expert_weights_scale", 1)
    dense_layers = keys.count("leading_dense_block_count", layers, 0, least=0)
    dense = [Dense(keys.count("feed_forward_length", MAX_WIDTH))] * dense_layers
    mixtures = [_mixture(each, shared, scale) for each in gguf_config.read_experts(keys)[dense_layers:]]
    config = gguf_config.read_decoder(keys, weights, "glm4_moe_lite", [attention] * layers, [*dense, *mixtures])
    return take_decoder(config, weights, INTERLEAVED_GGUF)


def _mixture(experts: Experts, shared: int, scale: float) -> Experts:
    router = Router(sigmoid=True, preferences=True, scale=scale)
    dense = Dense(shared * experts.inner_width, experts.activation)
    return replace(experts, shared=dense, shared_has_gate=False, router=router)


def _even(settings: Metadata, key: str) -> int:
    if (size := settings.count(key, MAX_HEAD_SIZE)) % 2:
        raise settings.invalid(key, "an even number")
    return size


def _discard_drafting(weights: Weights, layer_prefix: str, layers: int, drafting: int) -> None:
    weights.discard_under(*(layer_prefix.format(index) for index in range(layers, layers + drafting)))


MODEL_TYPES = {"glm4_moe_lite": from_hf}
ARCHITECTURES = {"deepseek2": from_gguf, "glm4moelite": from_gguf}
