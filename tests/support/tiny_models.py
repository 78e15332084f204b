"""Tiny random models in transformers' format, made without importing torch.

    model = tiny_model("qwen3", seed=1, num_hidden_layers=3)
    model.save(folder)                        # a Hugging Face folder
    model.save_gguf(path, "Q8_0")             # the same model as a GGUF

Configs have the spellings of published models. Weights are large enough for attention to be sharp,
so that a wrong rope or mask changes the logits plainly.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.support import families
from tests.support.tiny_sizes import SIZES, WINDOW
from tests.support.tiny_tokenizer import BOS_ID, EOS_ID, PAD_ID, VOCAB_SIZE, write_hf_tokenizer

_COMMON = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS_ID, "eos_token_id": EOS_ID, "pad_token_id": PAD_ID}
_LLAMA = {**SIZES, "rope_theta": 5000.0}
_GEMMA = {**_LLAMA, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": WINDOW, "tie_word_embeddings": True}
# Three layers of Gated DeltaNet to one of attention, and a recurrent layer last.
_QWEN3_5 = {
    **SIZES,
    "num_hidden_layers": 5,
    "full_attention_interval": 4,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}

# By model_type.
CONFIGS = {
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "head_dim": 32, "sliding_window": WINDOW},
    "mixtral": {**_LLAMA, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": {**_LLAMA, "tie_word_embeddings": True, "sliding_window": WINDOW, "use_sliding_window": False},
    "qwen3": {**_LLAMA, "head_dim": 32},
    "qwen3_moe": {
        **_LLAMA,
        "head_dim": 32,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "qwen3_5_text": {**_QWEN3_5, "tie_word_embeddings": True},
    "qwen3_5_moe_text": {
        **_QWEN3_5,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    "gemma3_text": {
        **_GEMMA,
        "num_hidden_layers": 7,
        "rope_local_base_freq": 10000.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {**_LLAMA, "sliding_window": WINDOW},
    "granite": {
        **_LLAMA,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.4,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "smollm3": {**_LLAMA, "num_hidden_layers": 5, "tie_word_embeddings": True},
    "gpt2": {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 256, "layer_norm_epsilon": 1e-5},
    **families.merged("CONFIGS"),
}


@dataclass
class TinyModel:
    """Tests may change `config` and `tensors` before saving."""

    config: dict
    tensors: dict[str, np.ndarray]

    def save(self, folder, dtype=np.float32):
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {
            name: np.asarray(values, np.int64 if values.dtype == np.int64 else dtype, order="C")
            for name, values in self.tensors.items()
        }
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.config), encoding="utf-8")
        write_hf_tokenizer(folder)
        return folder

    def save_gguf(self, path, matrix_type="F32"):
        """`matrix_type` is any type that the gguf package encodes, or a function from a tensor's name to one."""
        from tests.support.tiny_gguf import to_gguf

        return to_gguf(self).save(path, matrix_type)


def tiny_model(model_type="llama", seed=0, **config):
    """A random model; `config` overrides keys of its config.json."""
    config = {"model_type": model_type, **_COMMON, **(CONFIGS | families.merged("HF_CONFIGS"))[model_type], **config}
    rng = np.random.default_rng(seed)
    if family := families.BY_MODEL_TYPE.get(model_type):
        return TinyModel(
            config, dict(family.tensors(config, lambda name, *shape: _random(rng, name, shape, model_type)))
        )
    shapes = _gpt2_shapes(config) if model_type == "gpt2" else llama_like_shapes(config)
    return TinyModel(config, {name: _random(rng, name, shape, model_type) for name, shape in shapes})


def head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def is_stored_less_one(name, model_type):
    is_norm = name.endswith("norm.weight") and "linear_attn" not in name
    return is_norm and model_type.startswith(("gemma2", "gemma3", "qwen3_5", "qwen4"))


def recurrent_layers(config):
    layers, interval = range(config["num_hidden_layers"]), config.get("full_attention_interval", 1)
    if "layer_types" in config:
        return [kind == "linear_attention" for kind in config["layer_types"]]
    return [(layer + 1) % interval != 0 for layer in layers]


def _random(rng, name, shape, model_type):
    values = rng.standard_normal(shape, np.float32)
    if name.endswith(".bias"):
        return values * 0.3
    if name.endswith(("A_log", "dt_bias")):  # some heads forget within a few tokens, and some hardly at all
        return values - 1.5
    if "conv1d" in name:
        return values * 0.5
    if len(shape) == 1:
        return values * 0.2 + (0 if is_stored_less_one(name, model_type) else 1)
    sharpens = any(part in name for part in ("q_proj", "k_proj", "qkv_proj", "c_attn"))
    is_vocabulary = any(part in name for part in ("embed_tokens", "wte", "wpe", "lm_head"))
    inputs = shape[0] if model_type == "gpt2" and not is_vocabulary else shape[-1]
    return values * (2 if is_vocabulary else 1.4 if sharpens else 1) / inputs**0.5


def _linear(name, rows, columns, bias=False):
    yield name + ".weight", (rows, columns)
    if bias:
        yield name + ".bias", (rows,)


def llama_like_shapes(config):
    width, model_type = config["hidden_size"], config["model_type"]
    norms = ["input_layernorm", "post_attention_layernorm"]
    if model_type.startswith("gemma"):
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    yield "model.embed_tokens.weight", (config["vocab_size"], width)
    layers = [(f"model.layers.{layer}.", recurrent) for layer, recurrent in enumerate(recurrent_layers(config))]
    if config.get("mtp_num_hidden_layers"):  # the block that drafts further tokens
        layers.append(("mtp.layers.0.", False))
        yield "mtp.fc.weight", (width, 2 * width)
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            yield f"mtp.{norm}.weight", (width,)
    for layer, (at, recurrent) in enumerate(layers):
        yield from ((f"{at}{norm}.weight", (width,)) for norm in norms)
        if recurrent:
            yield from _delta_net_shapes(config, at + "linear_attn.")
        else:
            yield from _attention_shapes(config, at + "self_attn.")
        yield from _feed_forward_shapes(config, at, layer)
    yield "model.norm.weight", (width,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (config["vocab_size"], width)


def _attention_shapes(config, at):
    width, model_type, head = config["hidden_size"], config["model_type"], head_size(config)
    q, kv, bias = (
        config["num_attention_heads"] * head,
        config["num_key_value_heads"] * head,
        config.get("attention_bias"),
    )
    gates = q if model_type.startswith("qwen3_5") else 0
    for name, rows in ({"qkv": q + 2 * kv} if model_type == "phi3" else {"q": q + gates, "k": kv, "v": kv}).items():
        yield from _linear(f"{at}{name}_proj", rows, width, bias or model_type == "qwen2")
    yield from _linear(at + "o_proj", width, q, bias)
    if model_type.startswith(("qwen3", "gemma3")):
        yield from ((f"{at}{name}_norm.weight", (head,)) for name in "qk")


def _delta_net_shapes(config, at):
    width, heads, value_size = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    qkv = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * value_size
    for name, rows in {"qkv": qkv, "z": heads * value_size, "b": heads, "a": heads}.items():
        yield from _linear(f"{at}in_proj_{name}", rows, width)
    yield at + "conv1d.weight", (qkv, 1, config["linear_conv_kernel_dim"])
    yield from [(at + "A_log", (heads,)), (at + "dt_bias", (heads,)), (at + "norm.weight", (value_size,))]
    yield from _linear(at + "out_proj", width, heads * value_size)


def _feed_forward_shapes(config, at, layer):
    width, inner, model_type = config["hidden_size"], config["intermediate_size"], config["model_type"]

    def gated(at, inner, names=("gate_proj", "up_proj", "down_proj")):
        for name, shape in zip(names, [(inner, width), (inner, width), (width, inner)], strict=True):
            yield from _linear(at + name, *shape, config.get("mlp_bias"))

    if model_type == "phi3":
        yield from _linear(at + "mlp.gate_up_proj", 2 * inner, width)
        yield from _linear(at + "mlp.down_proj", width, inner)
    elif model_type == "mixtral":
        yield from _linear(at + "block_sparse_moe.gate", config["num_local_experts"], width)
        for expert in range(config["num_local_experts"]):
            yield from gated(f"{at}block_sparse_moe.experts.{expert}.", inner, ("w1", "w3", "w2"))
    elif "num_experts" in config and layer not in config.get("mlp_only_layers", ()):
        yield from _linear(at + "mlp.gate", config["num_experts"], width)
        for expert in range(config["num_experts"]):
            yield from gated(f"{at}mlp.experts.{expert}.", config["moe_intermediate_size"])
        if "shared_expert_intermediate_size" in config:
            yield from gated(at + "mlp.shared_expert.", config["shared_expert_intermediate_size"])
            yield from _linear(at + "mlp.shared_expert_gate", 1, width)
    else:
        yield from gated(at + "mlp.", inner)


def _gpt2_shapes(config):
    width = config["n_embd"]
    yield "transformer.wte.weight", (config["vocab_size"], width)
    yield "transformer.wpe.weight", (config["n_positions"], width)
    modules = {"ln_f": (width,)}
    for layer in range(config["n_layer"]):
        modules |= {
            f"h.{layer}.ln_1": (width,),
            f"h.{layer}.attn.c_attn": (width, 3 * width),
            f"h.{layer}.attn.c_proj": (width, width),
            f"h.{layer}.ln_2": (width,),
            f"h.{layer}.mlp.c_fc": (width, 4 * width),
            f"h.{layer}.mlp.c_proj": (4 * width, width),
        }
    for name, shape in modules.items():
        yield f"transformer.{name}.weight", shape
        yield f"transformer.{name}.bias", shape[-1:]
