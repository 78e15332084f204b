"""GLM-4.7-Flash, with a tensor of the block that drafts tokens."""

import gguf

from tests.support.tiny_sizes import SIZES

CONFIGS = {
    "glm4_moe_lite": {
        **SIZES,
        "num_hidden_layers": 3,
        "num_key_value_heads": 4,
        "num_nextn_predict_layers": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "n_routed_experts": 6,
        "num_experts_per_tok": 3,
        "n_shared_experts": 2,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 1.8,
        "norm_topk_prob": True,
        "rope_theta": 500.0,
    }
}
HF_ONLY = {"glm-halves": ("glm4_moe_lite", {"rope_interleave": False, "norm_topk_prob": False})}
MISTAKES = [
    ("glm4_moe_lite", {"rope_interleave": False}),
    ("glm4_moe_lite", {"rope_theta": 1000.0}),
    ("glm4_moe_lite", {"routed_scaling_factor": 1.5}),
    ("glm4_moe_lite", {"norm_topk_prob": False}),
]
EXACT = ["glm4_moe_lite"]
OPTIONAL = r"layers\.3\."


def tensors(config, random):
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (config["vocab_size"], width))
    shapes |= {"model.norm": (width,), f"model.layers.{layers}.eh_proj": (width, 2 * width)}
    for layer in range(layers):
        at, routed = f"model.layers.{layer}.", layer >= config["first_k_dense_replace"]
        shapes |= {f"{at}{name}_layernorm": (width,) for name in ("input", "post_attention")}
        shapes |= {f"{at}self_attn.{name}": shape for name, shape in _attention_shapes(config).items()}
        shapes |= {f"{at}mlp.{name}": shape for name, shape in _feed_forward_shapes(config, routed)}
        if routed:
            yield at + "mlp.gate.e_score_correction_bias", random(".bias", config["n_routed_experts"])
    for name, shape in shapes.items():
        yield name + ".weight", random(name, *shape) * (2 if "q_b_proj" in name else 1)


def _attention_shapes(config):
    width, heads, value = config["hidden_size"], config["num_attention_heads"], config["v_head_dim"]
    rank, latent = config["q_lora_rank"], config["kv_lora_rank"]
    plain, turned = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    return {
        "q_a_proj": (rank, width),
        "q_a_layernorm": (rank,),
        "q_b_proj": (heads * (plain + turned), rank),
        "kv_a_proj_with_mqa": (latent + turned, width),
        "kv_a_layernorm": (latent,),
        "kv_b_proj": (heads * (plain + value), latent),
        "o_proj": (width, heads * value),
    }


def _feed_forward_shapes(config, routed):
    width, networks = config["hidden_size"], {"": config["intermediate_size"]}
    if routed:
        inner, count = config["moe_intermediate_size"], config["n_routed_experts"]
        networks = {f"experts.{expert}.": inner for expert in range(count)}
        networks["shared_experts."] = inner * config["n_shared_experts"]
        yield "gate", (count, width)
    for at, inner in networks.items():
        yield from ((f"{at}{role}_proj", (inner, width)) for role in ("gate", "up"))
        yield at + "down_proj", (width, inner)


def to_gguf(model):
    from tests.support.tiny_gguf import TinyGGUF, common_keys, with_experts_stacked

    config = model.config
    latent, plain, turned = config["kv_lora_rank"], config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    keys = common_keys(config) | {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config["q_lora_rank"],
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + turned,
        "attention.value_length": latent,
        "attention.key_length_mla": plain + turned,
        "attention.value_length_mla": config["v_head_dim"],
        "rope.dimension_count": turned,
        "leading_dense_block_count": config["first_k_dense_replace"],
        "expert_count": config["n_routed_experts"],
        "expert_shared_count": config["n_shared_experts"],
        "expert_weights_scale": config["routed_scaling_factor"],
        "expert_weights_norm": config["norm_topk_prob"],
        "expert_gating_func": 2,
    }
    renamed = {}
    for name, values in with_experts_stacked(model.tensors).items():
        if "kv_b_proj" in name:
            by_head = values.reshape(config["num_attention_heads"], -1, latent)
            renamed[name.replace("kv_b", "k_b")] = by_head[:, :plain].swapaxes(1, 2)
            renamed[name.replace("kv_b", "v_b")] = by_head[:, plain:]
        elif "eh_proj" not in name:
            renamed[name.replace("correction_bias", "correction.bias")] = values
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DEEPSEEK2, config["num_hidden_layers"])
    converted = {names.get_name(name, try_suffixes=(".weight", ".bias")): values for name, values in renamed.items()}
    return TinyGGUF("deepseek2", keys, converted)
