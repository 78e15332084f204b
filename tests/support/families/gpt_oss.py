"""gpt-oss in floats. Its experts are stored as (inputs, outputs), with gate and up taking turns."""

import gguf

from tests.support.tiny_sizes import ORIGINAL_CONTEXT, SIZES, WINDOW

_YARN = {"rope_type": "yarn", "factor": 4.0, "truncate": False, "original_max_position_embeddings": ORIGINAL_CONTEXT}
CONFIGS = {
    "gpt_oss": {
        **SIZES,
        "head_dim": 16,
        "sliding_window": WINDOW,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "max_position_embeddings": 2048,
        "rope_theta": 673.0,  # with which YaRN's ramp ends at a whole pair, to which llama.cpp rounds it
        "rope_scaling": _YARN,
        "swiglu_limit": 7.0,
    }
}
VARIANTS = {"gpt-oss-ramp": ("gpt_oss", {"rope_theta": 150000.0})}
NO_PEER = ["gpt-oss-ramp"]
MISTAKES = [
    ("gpt_oss", {"swiglu_limit": 9.0}),
    ("gpt_oss", {"sliding_window": WINDOW + 1}),
    ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"]}),
    ("gpt-oss-ramp", {"rope_scaling": {**_YARN, "truncate": True}}),
]
EXACT = ["gpt_oss"]
OPTIONAL = r"^output\.weight"


def tensors(config, random):
    width, inner, count = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    q, kv = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
    matrices = {"q_proj": (q, width), "k_proj": (kv, width), "v_proj": (kv, width), "o_proj": (width, q)}
    matrices = {"self_attn." + name: shape for name, shape in matrices.items()} | {"mlp.router": (count, width)}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        yield name, random(name, config["vocab_size"], width)
    yield "model.norm.weight", random("norm", width)
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}."
        for name, shape in matrices.items():
            yield f"{at}{name}.weight", random(name, *shape)
            yield f"{at}{name}.bias", random(".bias", shape[0])
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield f"{at}{name}.weight", random(name, width)
        yield at + "self_attn.sinks", 3 + 5 * random(".bias", config["num_attention_heads"])
        # Large enough to reach the limit often.
        yield at + "mlp.experts.gate_up_proj", 5 * random("experts", count, 2 * inner, width).swapaxes(1, 2)
        yield at + "mlp.experts.gate_up_proj_bias", 5 * random(".bias", count, 2 * inner)
        yield at + "mlp.experts.down_proj", random("experts", count, width, inner).swapaxes(1, 2) / 12
        yield at + "mlp.experts.down_proj_bias", random(".bias", count, width)


def to_gguf(model):
    from tests.support.tiny_gguf import TinyGGUF, common_keys

    config = model.config
    keys = common_keys(config) | {
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "attention.sliding_window": config["sliding_window"],
        "expert_feed_forward_length": config["intermediate_size"],
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": config["rope_scaling"]["factor"],
        "rope.scaling.original_context_length": ORIGINAL_CONTEXT,
    }
    names, converted = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT_OSS, config["num_hidden_layers"]), {}
    for name, values in model.tensors.items():
        if ".experts." not in name:
            stem, ending = (name, "weight") if name.endswith("sinks") else name.rsplit(".", 1)
            converted[f"{names.get_name(stem)}.{ending}"] = values
            continue
        ending, values = ("bias", values) if name.endswith("bias") else ("weight", values.swapaxes(1, 2))
        roles = {"gate": values[:, 0::2], "up": values[:, 1::2]} if "gate_up" in name else {"down": values}
        converted |= {f"blk.{name.split('.')[2]}.ffn_{role}_exps.{ending}": part for role, part in roles.items()}
    return TinyGGUF("gpt-oss", keys, converted)
