"""Granite 4: with Mamba-2 or all attention, with experts or dense."""

import numpy as np

from tests.support.tiny_mamba import TinyMamba
from tests.support.tiny_sizes import SIZES

CONFIGS = {
    "granitemoehybrid": {
        **SIZES,
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "tie_word_embeddings": True,
        "position_embedding_type": "nope",
        "rope_theta": 5000.0,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.4,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
        "intermediate_size": 32,
        "shared_intermediate_size": 96,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
        "mamba_d_state": 16,
        "mamba_n_groups": 1,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_chunk_size": 32,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
    }
}
_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 96}
_ROPE = {"position_embedding_type": "rope"}
_ALL_ATTENTION = {"layer_types": ["attention"] * 2, "num_hidden_layers": 2, **_ROPE}
VARIANTS = {
    "granite4-h-dense-rope": ("granitemoehybrid", _DENSE | _ROPE),
    "granite4-attention": ("granitemoehybrid", _DENSE | _ALL_ATTENTION),
    "granite4-attention-experts": ("granitemoehybrid", _ALL_ATTENTION),
}
_OPTIONS = {"mamba_conv_bias": False, "mamba_proj_bias": True, "attention_bias": True, "mamba_n_groups": 2}
HF_ONLY = {
    "granite4-h-options": (
        "granitemoehybrid",
        {**_DENSE, **_OPTIONS, "mamba_d_state": 10, "mamba_d_conv": 3, "time_step_limit": [0.3, float("inf")]},
    ),
}
MISTAKES = [
    ("granitemoehybrid", _ROPE),
    ("granitemoehybrid", {"num_experts_per_tok": 2}),
    ("granite4-h-options", {"time_step_limit": None}),
]


def mamba(config):
    keys = ("n_heads", "d_head", "d_state", "n_groups", "d_conv", "conv_bias", "proj_bias")
    return TinyMamba(*(config["mamba_" + key] for key in keys))


def tensors(config, random):
    return {name: random(name, *shape) for name, shape in shapes(config)}


def shapes(config):
    width, experts = config["hidden_size"], config["num_local_experts"]
    inner, shared = config["intermediate_size"], config["shared_intermediate_size"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    yield "model.embed_tokens.weight", (config["vocab_size"], width)
    for layer, kind in enumerate(config["layer_types"]):
        at = f"model.layers.{layer}."
        yield from ((f"{at}{norm}_layernorm.weight", (width,)) for norm in ("input", "post_attention"))
        if kind == "mamba":
            yield from mamba(config).shapes(at + "mamba.", width)
        else:
            for name, rows in {"q": width, "k": kv_width, "v": kv_width, "o": width}.items():
                yield f"{at}self_attn.{name}_proj.weight", (rows, width)
                if config.get("attention_bias"):
                    yield f"{at}self_attn.{name}_proj.bias", (rows,)
        yield at + "shared_mlp.input_linear.weight", (2 * shared, width)
        yield at + "shared_mlp.output_linear.weight", (width, shared)
        if experts:
            yield at + "block_sparse_moe.router.layer.weight", (experts, width)
            yield at + "block_sparse_moe.input_linear.weight", (experts, 2 * inner, width)
            yield at + "block_sparse_moe.output_linear.weight", (experts, width, inner)
    yield "model.norm.weight", (width,)


def to_gguf(model):
    from tests.support.tiny_gguf import llama_like_gguf
    from tests.support.tiny_models import TinyModel

    config, kinds = model.config, model.config["layer_types"]
    suffixes = {"block_sparse_moe": "_exps", "shared_mlp": "_shexp" if config["num_local_experts"] else ""}
    like_llama, own = {}, {}
    for name, values in model.tensors.items():
        layer, module, rest = [*name.removeprefix("model.layers.").split(".", 2), ""][:3]
        if module == "mamba":
            stored_name, stored = mamba(config).gguf_tensor(rest, values)
            own[f"blk.{layer}.{stored_name}"] = stored
        elif rest == "input_linear.weight":
            for role, half in zip(("gate", "up"), np.split(values, 2, axis=-2), strict=True):
                own[f"blk.{layer}.ffn_{role}{suffixes[module]}.weight"] = half
        elif rest == "output_linear.weight":
            own[f"blk.{layer}.ffn_down{suffixes[module]}.weight"] = values
        elif rest == "router.layer.weight":
            own[f"blk.{layer}.ffn_gate_inp.weight"] = values
        else:
            like_llama[name] = values
    file = llama_like_gguf(TinyModel(config | {"model_type": "granite"}, like_llama))
    if "mamba" in kinds or config["num_local_experts"]:
        file.architecture = "granitehybrid" if "mamba" in kinds else "granitemoe"
    file.tensors |= own
    file.keys |= mamba(config).gguf_keys() | {
        "attention.head_count_kv": [0 if kind == "mamba" else config["num_key_value_heads"] for kind in kinds],
        "expert_shared_feed_forward_length": config["shared_intermediate_size"],
        "rope.scaling.finetuned": config["position_embedding_type"] == "rope",
    }
    return file
