"""Nemotron-H: with experts, with latent experts and a drafting block, and dense."""

import re

import numpy as np

from tests.support.tiny_mamba import TinyMamba
from tests.support.tiny_sizes import SIZES

_EXPERTS = {
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def _pattern(letters):
    return {"hybrid_override_pattern": letters, "num_hidden_layers": len(letters)}


CONFIGS = {
    "nemotron_h": {
        **{key: value for key, value in SIZES.items() if key != "rms_norm_eps"},
        **_EXPERTS,
        **_pattern("MEM*EM"),
        "head_dim": 32,
        "layer_norm_epsilon": 1e-5,
        "mlp_hidden_act": "relu2",
        "mamba_num_heads": 6,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 3,
        "conv_kernel": 4,
        "chunk_size": 32,
        "use_conv_bias": True,
        "use_bias": False,
        "mlp_bias": False,
        "time_step_limit": [0.0, float("inf")],
    }
}
VARIANTS = {
    "nemotron-dense": ("nemotron_h", _pattern("M-MM*-")),
    "nemotron-latent": ("nemotron_h", {**_pattern("MEM*E"), "moe_latent_size": 32}),
}
HF_ONLY = {
    "nemotron-options": (
        "nemotron_h",
        {
            **_pattern("M-*ME"),
            "moe_latent_size": 32,
            "num_nextn_predict_layers": 1,
            "use_bias": True,
            "mlp_bias": True,
            "norm_topk_prob": False,
            "mamba_head_dim": 10,
        },
    ),
}
MISTAKES = [("nemotron_h", {"routed_scaling_factor": 2.0}), ("nemotron-latent", {"norm_topk_prob": False})]
EXACT = ["nemotron_h"]

_GGUF_NAMES = {
    "backbone.embeddings": "token_embd",
    "backbone.norm_f": "output_norm",
    "lm_head": "output",
    r"backbone.layers.(\d+).norm": r"blk.\1.attn_norm",
    "backbone.layers": "blk",
    "mixer.([qkv])_proj": r"attn_\1",
    "mixer.o_proj": "attn_output",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.gate": "ffn_gate_inp",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    "mixer.(up|down)_proj": r"ffn_\1",
    "mixer.shared_experts.(up|down)_proj": r"ffn_\1_shexp",
    r"mixer.experts.\d+.(up|down)_proj": r"ffn_\1_exps",
}


def mamba(config):
    keys = ("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel", "use_conv_bias")
    return TinyMamba(*(config[key] for key in keys), config["use_bias"])


def tensors(config, random):
    return {name: random(name, *shape) for name, shape in shapes(config)}


def shapes(config):
    width = config["hidden_size"]
    yield "backbone.embeddings.weight", (config["vocab_size"], width)
    layers = [(f"backbone.layers.{layer}.", kind) for layer, kind in enumerate(config["hybrid_override_pattern"])]
    if config.get("num_nextn_predict_layers"):
        layers += [("mtp.layers.0.", "*"), ("mtp.layers.1.", "E")]
        yield "mtp.layers.0.eh_proj.weight", (width, 2 * width)
        yield from ((f"mtp.layers.{norm}.weight", (width,)) for norm in ("0.enorm", "0.hnorm", "1.final_layernorm"))
    for at, kind in layers:
        yield at + "norm.weight", (width,)
        yield from _block(config, at + "mixer.", kind)
    yield "backbone.norm_f.weight", (width,)
    yield "lm_head.weight", (config["vocab_size"], width)


def _block(config, at, kind):
    width, biased = config["hidden_size"], config["mlp_bias"]
    if kind == "M":
        yield from mamba(config).shapes(at, width)
    elif kind == "*":
        q, kv = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
        yield from ((f"{at}{name}_proj.weight", (rows, width)) for name, rows in {"q": q, "k": kv, "v": kv}.items())
        yield at + "o_proj.weight", (width, q)
    elif kind == "-":
        yield from _there_and_back(at, width, config["intermediate_size"], biased)
    else:
        count, latent = config["n_routed_experts"], config.get("moe_latent_size")
        yield from [(at + "gate.weight", (count, width)), (at + "gate.e_score_correction_bias", (count,))]
        for expert in range(count):
            yield from _there_and_back(f"{at}experts.{expert}.", latent or width, config["moe_intermediate_size"])
        yield from _there_and_back(at + "shared_experts.", width, config["moe_shared_expert_intermediate_size"], biased)
        if latent:
            yield from _there_and_back(at, width, latent, biased, ("fc1_latent", "fc2_latent"))


def _there_and_back(at, width, inner, biased=False, names=("up", "down")):
    for name, shape in zip(names, [(inner, width), (width, inner)], strict=True):
        yield f"{at}{name}_proj.weight", shape
        if biased:
            yield f"{at}{name}_proj.bias", shape[:1]


def to_gguf(model):
    from tests.support.tiny_gguf import TinyGGUF, common_keys

    config, pattern = model.config, model.config["hybrid_override_pattern"]
    widths = {"-": config["intermediate_size"], "E": config["moe_intermediate_size"]}
    keys = {key: value for key, value in common_keys(config).items() if "E" in pattern or "expert" not in key}
    keys |= mamba(config).gguf_keys() | {
        "attention.head_count_kv": [config["num_key_value_heads"] * (kind == "*") for kind in pattern],
        "feed_forward_length": [widths.get(kind, 0) for kind in pattern],
        "attention.layer_norm_rms_epsilon": config["layer_norm_epsilon"],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "rope.dimension_count": config["hidden_size"] // config["num_attention_heads"],
        "rope.scaling.finetuned": False,
    }
    if "E" in pattern:
        keys |= {
            "expert_count": config["n_routed_experts"],
            "expert_shared_feed_forward_length": config["moe_shared_expert_intermediate_size"],
            "expert_shared_count": config["n_shared_experts"],
            "expert_group_count": config["n_group"],
            "expert_weights_norm": config["norm_topk_prob"],
            "expert_weights_scale": config["routed_scaling_factor"],
        }
    if "moe_latent_size" in config:
        keys["moe_latent_size"] = config["moe_latent_size"]
    groups = {}
    for name, values in model.tensors.items():
        for part, replacement in _GGUF_NAMES.items():
            name = re.sub(part, replacement, name)
        layer, is_mamba, own_name = name.partition("mixer.")
        if is_mamba:
            own_name, values = mamba(config).gguf_tensor(own_name, values)
        groups.setdefault(layer + own_name, []).append(values)
    stored = {name: np.stack(group) if "_exps" in name else group[0] for name, group in groups.items()}
    return TinyGGUF("nemotron_h_moe" if "E" in pattern else "nemotron_h", keys, stored)
