"""gpt-oss: attention with sinks, a short window in every other layer, and experts with biases."""

from dataclasses import replace

from relume.models import gguf_config, hf_config
from relume.models.blocks.clamped_experts import ClampedExperts
from relume.models.blocks.experts import Experts
from relume.models.conventions import GGUF, hf_convention, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.metadata import MAX_WIDTH, Metadata
from relume.models.stack import all_but_every
from relume.models.weights import Weights
from relume.types.errors import ModelError

DEFAULTS = {"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36}
DEFAULTS |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128}
DEFAULTS |= {"num_local_experts": 128, "num_experts_per_tok": 4, "max_position_embeddings": 131072}
_MORE_DEFAULTS = {"rope_theta": 150000.0, "rms_norm_eps": 1e-5, "attention_bias": True}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_HF_NAMES = {
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
}
_GGUF = replace(GGUF, biases=frozenset({"qkv", "attention_output", "router"}), may_tie=False)
_OTHER_NAMES = {"ffn_norm": "post_attention_norm", "attn_output": "attn_out"}  # llama.cpp's, and Ollama's
_MERGED_EXPERTS = "blk.0.ffn_gate_up_exps.weight"


def from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS | _MORE_DEFAULTS)
    if "rope_parameters" not in settings and "rope_scaling" not in settings:
        settings = settings.with_values(rope_parameters=_YARN)
    settings.refuse("swiglu_alpha", unless=1.702)
    attention = [replace(each, sinks=True) for each in hf_config.read_attention(settings)]
    attention = hf_config.with_windows(settings, attention, all_but_every(2, len(attention)))
    experts = hf_config.read_experts(settings, "intermediate_size", renormalise=True)
    config = hf_config.read_decoder(settings, "gpt_oss", attention, _clamped(experts, settings))
    convention = hf_convention(settings).with_names(_HF_NAMES)
    return take_decoder(config, weights, replace(convention, biases=convention.biases | {"router"}))


def from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    if _MERGED_EXPERTS in weights:
        raise _unknown_order()
    return _take_gguf(keys, weights)


def from_ollama(keys: Metadata, weights: Weights) -> DecoderConfig:
    """In its older files the rows of gate and up take turns, as they do in the published MXFP4 weights."""
    if _MERGED_EXPERTS in weights and weights.type_of(_MERGED_EXPERTS).is_float:
        raise _unknown_order()
    inner = weights.height("blk.0.ffn_down_exps.weight", MAX_WIDTH, axis=-1)
    return _take_gguf(keys.with_defaults({"expert_feed_forward_length": inner, "rope.scaling.type": "yarn"}), weights)


def _take_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    attention = gguf_config.read_attention(keys, weights, whole_pairs=False)
    layers = zip(attention, all_but_every(2, len(attention)), strict=True)
    attention = [replace(each, window=each.window * slides, sinks=True) for each, slides in layers]
    keys.refuse("attention.sliding_window_pattern", unless=2)
    experts = _clamped(gguf_config.read_experts(keys), keys)
    config = gguf_config.read_decoder(keys, weights, "gpt_oss", attention, experts)
    names = {name: other for name, other in _OTHER_NAMES.items() if f"blk.0.{other}.weight" in weights}
    if "blk.0.attn_sinks" in weights:  # as Ollama writes it
        names["attn_sinks.weight"] = "attn_sinks"
    return take_decoder(config, weights, _GGUF.with_names(names))


def _unknown_order() -> ModelError:
    """Writers differ in how they order the rows of gate and up, and no key tells."""
    return ModelError("This gpt-oss file has its experts' gate and up merged; use a newer file, which has them apart.")


def _clamped(experts: list[Experts], settings: Metadata) -> list[ClampedExperts]:
    limit = settings.number("swiglu_limit", 7)
    return [ClampedExperts(each.count, each.used, each.inner_width, "quick_gelu", limit=limit) for each in experts]


MODEL_TYPES = {"gpt_oss": from_hf}
ARCHITECTURES = {"gpt-oss": from_gguf, "gptoss": from_ollama}
