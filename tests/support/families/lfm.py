"""LFM2, its mixture, and LFM3."""

import re

import numpy as np

from tests.support.tiny_sizes import FULL, SIZES, SLIDING, WINDOW

_SIZES = {key: value for key, value in SIZES.items() if key not in ("rms_norm_eps", "tie_word_embeddings")}
_SIZES |= {"norm_eps": 1e-5, "conv_bias": False, "num_hidden_layers": 4, "conv_L_cache": 3}
_LAYERS = ["conv", "conv", FULL, "conv"]
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 300.0},
    FULL: {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.5},
}

CONFIGS = {
    "lfm2": {
        **_SIZES,
        "full_attn_idxs": [2],
        "rope_theta": 5000.0,
        "block_ff_dim": 130,  # two thirds of it, rounded up, are the 96 of `intermediate_size`
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 32,
    },
    "lfm2_moe": {
        **_SIZES,
        "layer_types": _LAYERS,
        "rope_theta": 5000.0,
        "num_dense_layers": 1,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "use_expert_bias": True,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    },
    "lfm3": {
        **_SIZES,
        "layer_types": ["conv", FULL, SLIDING, "conv"],
        "head_dim": 32,
        "conv_L_cache": 7,
        "sliding_window": WINDOW,
        "rope_parameters": _ROPES,
    },
}
VARIANTS = {"lfm2.5": ("lfm2", {"layer_types": ["conv", FULL, "conv", FULL], "tie_embedding": False})}
HF_ONLY = {
    "lfm2-biases": ("lfm2", {"conv_bias": True}),
    "lfm2-moe-options": ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 0.7}),
    "lfm3-defaults": (
        "lfm3",
        {
            "num_hidden_layers": 5,
            "layer_types": None,
            "rope_parameters": None,
            "use_sandwich_norm": False,
            "use_attention_gate": False,
        },
    ),
}
NO_PEER = ["lfm3"]  # newer than the llama.cpp of the peers
MISTAKES = [
    ("lfm2", {"rope_theta": 1e6}),
    ("lfm2_moe", {"norm_topk_prob": False}),
    ("lfm2-moe-options", {"routed_scaling_factor": 1.0}),
    ("lfm3", {"sliding_window": WINDOW + 1}),
    ("lfm3", {"rope_parameters": {**_ROPES, FULL: {**_ROPES[FULL], "partial_rotary_factor": 0.75}}}),
    ("lfm3", {"rope_parameters": {**_ROPES, SLIDING: _ROPES[FULL]}}),
]
EXACT = ["lfm3"]

# From a name's part to GGUF's. The gguf package has no table for LFM3.
_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "lm_head": "output",
    "model.layers": "blk",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "operator_norm": "attn_norm",
    r"self_attn.([qkv]|gate)_proj": r"attn_\1",
    r"self_attn.([qk])_(layer)?norm": r"attn_\1_norm",
    r"self_attn.(o|out)_proj": "attn_output",
    r"(?<=\d\.)conv": "shortconv",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "feed_forward.gate": "ffn_gate_inp",
    **{f"feed_forward.w{number}": f"ffn_{role}" for number, role in enumerate(("gate", "down", "up"), 1)},
    **{rf"feed_forward.experts.\d+.w{n}": f"ffn_{role}_exps" for n, role in enumerate(("gate", "down", "up"), 1)},
}


def layer_types(config):
    layers = range(config["num_hidden_layers"])
    if config.get("layer_types"):
        return config["layer_types"]
    if config["model_type"] == "lfm3":
        return [FULL if layer % 4 == 2 else SLIDING if layer and layer % 4 == 0 else "conv" for layer in layers]
    return [FULL if layer in config["full_attn_idxs"] else "conv" for layer in layers]


def tensors(config, random):
    return {name: random(name, *shape) for name, shape in shapes(config)}


def shapes(config):
    width = config["hidden_size"]
    norms = ["operator_norm", "ffn_norm"]
    if config["model_type"] == "lfm3" and config.get("use_sandwich_norm", True):
        norms += ["post_operator_norm", "post_ffn_norm"]
    yield "model.embed_tokens.weight", (config["vocab_size"], width)
    for layer, kind in enumerate(layer_types(config)):
        at = f"model.layers.{layer}."
        yield from ((f"{at}{norm}.weight", (width,)) for norm in norms)
        yield from _conv(config, at + "conv.") if kind == "conv" else _attention(config, at + "self_attn.")
        yield from _feed_forward(config, at + "feed_forward.", layer)
    yield "model.embedding_norm.weight", (width,)
    if not config.get("tie_embedding", True):
        yield "lm_head.weight", (config["vocab_size"], width)


def _conv(config, at):
    width, taps = config["hidden_size"], config["conv_L_cache"]
    for name, shape in {"in_proj": (3 * width, width), "conv": (width, 1, taps), "out_proj": (width, width)}.items():
        yield f"{at}{name}.weight", shape
        if config["conv_bias"]:
            yield f"{at}{name}.bias", shape[:1]


def _attention(config, at):
    width, heads, is_third = config["hidden_size"], config["num_attention_heads"], config["model_type"] == "lfm3"
    size = config.get("head_dim", width // heads)
    yield at + "q_proj.weight", (heads * size, width)
    yield from ((f"{at}{name}_proj.weight", (config["num_key_value_heads"] * size, width)) for name in "kv")
    yield from ((f"{at}{name}_{'norm' if is_third else 'layernorm'}.weight", (size,)) for name in "qk")
    yield at + ("o_proj.weight" if is_third else "out_proj.weight"), (width, heads * size)
    if is_third and config.get("use_attention_gate", True):
        yield at + "gate_proj.weight", (heads, width)


def _feed_forward(config, at, layer):
    width, networks, inner = config["hidden_size"], [at], config["intermediate_size"]
    if layer >= config.get("num_dense_layers", layer + 1):
        count, inner = config["num_experts"], config["moe_intermediate_size"]
        networks = [f"{at}experts.{expert}." for expert in range(count)]
        yield at + "gate.weight", (count, width)
        if config["use_expert_bias"]:
            yield at + "expert_bias", (count,)
    for network in networks:
        yield from ((f"{network}{name}.weight", (inner, width)) for name in ("w1", "w3"))
        yield network + "w2.weight", (width, inner)


def to_gguf(model):
    from tests.support.tiny_gguf import TinyGGUF, common_keys

    config, kinds = model.config, layer_types(model.config)
    architecture = config["model_type"].replace("_", "")
    keys = common_keys(config) | {
        "attention.head_count_kv": [0 if kind == "conv" else config["num_key_value_heads"] for kind in kinds],
        "attention.layer_norm_rms_epsilon": config["norm_eps"],
        "shortconv.l_cache": config["conv_L_cache"],
    }
    names = _GGUF_NAMES | {"model.embedding_norm": "output_norm" if architecture == "lfm3" else "token_embd_norm"}
    groups = {}
    for name, values in model.tensors.items():
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        groups.setdefault(name, []).append(values.squeeze())
    stored = {name: np.stack(group) if "_exps" in name else group[0] for name, group in groups.items()}
    if architecture == "lfm2moe":
        keys |= {"leading_dense_block_count": config["num_dense_layers"], "expert_gating_func": 2}
    if architecture == "lfm3":
        size, ropes = config["head_dim"], config["rope_parameters"]
        keys |= dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), size)
        keys |= {"rope.freq_base": ropes[FULL]["rope_theta"], "rope.freq_base_swa": ropes[SLIDING]["rope_theta"]}
        keys["attention.sliding_window"] = config["sliding_window"]
        keys["attention.sliding_window_pattern"] = [kind == SLIDING for kind in kinds]
        turning = np.arange(size // 2) < ropes[FULL]["partial_rotary_factor"] * size / 2
        stored["rope_freqs.weight"] = np.where(turning, 1, 1e30)
    return TinyGGUF(architecture, keys, stored)


OPTIONAL = r"rope_freqs"
