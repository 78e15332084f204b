"""Gemma 4 as E2B has it, with per-layer embeddings and shared caches; the 26B and the 12B are cases of it."""

import re

import gguf
import numpy as np

from tests.support.tiny_sizes import FULL, SIZES, SLIDING, WINDOW

ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 300.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
}
_GEMMA4 = {
    **SIZES,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "rope_parameters": ROPES,
    "final_logit_softcapping": 5.0,
    "tie_word_embeddings": True,
}
_LARGE = {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
    "num_kv_shared_layers": 0,
}
CONFIGS = {
    "gemma4_text": {
        **_GEMMA4,
        "num_hidden_layers": 6,
        "layer_types": [SLIDING, FULL] * 3,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 384,
    },
    "gemma4_unified_text": _GEMMA4 | _LARGE,
}
MIXTURE = {
    **_LARGE,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}
VARIANTS = {"gemma4-mixture": ("gemma4_text", MIXTURE)}
HF_ONLY = {"gemma4-one-shape": ("gemma4_text", {"global_head_dim": 16, "sliding_window": 4096})}
MISTAKES = [
    ("gemma4_text", {"sliding_window": WINDOW + 1}),
    ("gemma4_text", {"rope_parameters": {**ROPES, FULL: {**ROPES[FULL], "partial_rotary_factor": 0.5}}}),
    ("gemma4_text", {"rope_parameters": {**ROPES, SLIDING: {"rope_theta": 1000.0}}}),
    ("gemma4_text", {"final_logit_softcapping": None}),
    ("gemma4_unified_text", {"hidden_activation": "silu"}),
    ("gemma4-mixture", {"top_k_experts": 2}),
]
EXACT = ["gemma4_text", "gemma4-mixture"]
OPTIONAL = r"(layers|blk)\.[45]\.(self_attn\.[kv]_|attn_[kv])|rope_freqs"


def tensors(config, random):
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    per_layer = config.get("hidden_size_per_layer_input", 0)
    shapes = {"embed_tokens.weight": (config["vocab_size"], width), "norm.weight": (width,)}
    if per_layer:
        shapes["embed_tokens_per_layer.weight"] = config["vocab_size_per_layer_input"], layers * per_layer
        shapes["per_layer_model_projection.weight"] = layers * per_layer, width
        shapes["per_layer_projection_norm.weight"] = (per_layer,)
    for layer in range(layers):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in _layer_shapes(config, layer)}
    for name, shape in shapes.items():
        # Scores are not scaled, so the norms' weights keep them in the usual range.
        yield "model." + name, random(name, *shape) * (0.55 if re.search("[qk]_norm", name) else 1)


def _inner_width(config, layer):
    shares = layer >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
    return config["intermediate_size"] * (2 if shares and config.get("use_double_wide_mlp") else 1)


def _kv_heads(config, kind):
    fewer = kind == FULL and config.get("attention_k_eq_v")
    return config["num_global_key_value_heads" if fewer else "num_key_value_heads"]


def _layer_shapes(config, layer):
    width, kind, inner = config["hidden_size"], config["layer_types"][layer], _inner_width(config, layer)
    head = config["global_head_dim" if kind == FULL else "head_dim"]
    q, kv = config["num_attention_heads"] * head, _kv_heads(config, kind) * head
    weights = {"self_attn.q_proj": (q, width), "self_attn.k_proj": (kv, width), "self_attn.o_proj": (width, q)}
    if kind == SLIDING or not config.get("attention_k_eq_v"):
        weights["self_attn.v_proj"] = kv, width
    weights |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    weights |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    norms = [f"{place}_layernorm" for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")]
    if size := config.get("hidden_size_per_layer_input"):
        weights |= {"per_layer_input_gate": (size, width), "per_layer_projection": (width, size)}
        norms += ["post_per_layer_input_norm"]
    if config.get("enable_moe_block"):
        count, inner = config["num_experts"], config["moe_intermediate_size"]
        weights["router.proj"] = count, width
        norms += ["post_feedforward_layernorm_1", "post_feedforward_layernorm_2", "pre_feedforward_layernorm_2"]
        yield from [("router.scale", (width,)), ("router.per_expert_scale", (count,))]
        yield from [("experts.gate_up_proj", (count, 2 * inner, width)), ("experts.down_proj", (count, width, inner))]
    yield "layer_scalar", (1,)
    yield from ((name + ".weight", shape) for name, shape in (weights | dict.fromkeys(norms, (width,))).items())


def to_gguf(model):
    from tests.support.tiny_gguf import TinyGGUF, common_keys

    config, layers, kinds = model.config, model.config["num_hidden_layers"], model.config["layer_types"]
    full, sliding, ropes = config["global_head_dim"], config["head_dim"], config["rope_parameters"]
    keys = common_keys(config) | {
        "feed_forward_length": [_inner_width(config, layer) for layer in range(layers)],
        "attention.head_count_kv": [_kv_heads(config, kind) for kind in kinds],
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": [kind == SLIDING for kind in kinds],
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        "rope.freq_base": ropes[FULL]["rope_theta"],
        "rope.freq_base_swa": ropes[SLIDING]["rope_theta"],
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: full, key + "_swa": sliding}
    if "top_k_experts" in config:
        keys["expert_used_count"] = config["top_k_experts"]
    turning = np.arange(full // 2) < full // 2 * ropes[FULL]["partial_rotary_factor"]
    converted = {"rope_freqs.weight": np.where(turning, 1, 1e30)}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, layers)
    scales = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
    for name, values in model.tensors.items():
        if match := re.fullmatch(r"model\.layers\.(\d+)\.(router\.\w*scale)", name):
            converted[f"blk.{match[1]}.{scales[match[2]]}"] = values
        else:
            converted[names.get_name(name.removesuffix(".weight")) + ".weight"] = values
    return TinyGGUF("gemma4", keys, converted)
