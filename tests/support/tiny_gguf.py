"""Converts a tiny model to GGUF by llama.cpp's conventions. Tensor names come from the gguf package's table."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from tests.support.tiny_models import head_size
from tests.support.tiny_tokenizer import add_gguf_tokenizer

_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
_INTERLEAVED = ("llama", "granite", "smollm3")
_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "n_layer": "block_count",
    "n_embd": "embedding_length",
    "n_positions": "context_length",
    "n_head": "attention.head_count",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
}


@dataclass
class TinyGGUF:
    """`keys` are those under the architecture's name. Tests may change all three before saving."""

    architecture: str
    keys: dict
    tensors: dict[str, np.ndarray]

    def save(self, path, matrix_type="F32"):
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, value in self.keys.items():
            kind = (
                gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else gguf.GGUFValueType.get_type(value)
            )
            writer.add_key_value(f"{self.architecture}.{key}", value, kind)
        add_gguf_tokenizer(writer)
        for name, values in self.tensors.items():
            stays_float = values.ndim == 1 or "ffn_gate_inp" in name or "position_embd" in name
            type_name = "F32" if stays_float else matrix_type(name) if callable(matrix_type) else matrix_type
            stored_as = gguf.GGMLQuantizationType[type_name]
            writer.add_tensor(
                name, gguf.quantize(np.ascontiguousarray(values, np.float32), stored_as), raw_dtype=stored_as
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return Path(path)


def to_gguf(model):
    config = model.config
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    keys = {key: config[name] for name, key in _KEYS.items() if name in config}
    tensors = _tensors(model, architecture, keys["block_count"])
    if architecture == "gpt2":
        keys["feed_forward_length"] = 4 * config["n_embd"]
        return TinyGGUF(architecture, keys, tensors)
    if "head_dim" in config:
        keys["attention.key_length"] = keys["attention.value_length"] = config["head_dim"]
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        keys["attention.sliding_window"] = config["sliding_window"]
    _add_rope(config, keys, tensors)
    return TinyGGUF(architecture, keys, tensors)


def _tensors(model, architecture, layers):
    known = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], layers)
    tensors = {}
    for name, values in _with_experts_stacked(model.tensors).items():
        if architecture in _INTERLEAVED and re.search(r"\.[qk]_proj\.", name):
            halves = values.reshape(-1, 2, head_size(model.config) // 2, *values.shape[1:])
            values = np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(values.shape)
        elif architecture.startswith("gemma") and name.endswith("norm.weight"):
            values = values + 1
        elif architecture == "gpt2" and ".h." in name:
            values = values.T
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    return tensors


def _with_experts_stacked(tensors):
    groups = defaultdict(list)
    for name, values in tensors.items():
        groups[re.sub(r"\.experts\.\d+\.", ".experts.", name)].append(values)
    return {name: np.stack(group) if ".experts." in name else group[0] for name, group in groups.items()}


def _add_rope(config, keys, tensors):
    width = keys["rope.dimension_count"] = int(head_size(config) * config.get("partial_rotary_factor", 1))
    scaling = config.get("rope_scaling") or {}
    kind = scaling.get("rope_type", scaling.get("type"))
    if kind in ("linear", "yarn"):
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = kind, scaling["factor"]
    if kind == "yarn":
        keys["rope.scaling.original_context_length"] = scaling["original_max_position_embeddings"]
    elif kind == "llama3":
        wavelengths = math.tau * config["rope_theta"] ** (np.arange(0, width, 2) / width)
        turns = scaling["original_max_position_embeddings"] / wavelengths
        ends = scaling["low_freq_factor"], scaling["high_freq_factor"]
        tensors["rope_freqs.weight"] = 1 / np.interp(turns, ends, (1 / scaling["factor"], 1))
    elif kind == "longrope":
        original = config["original_max_position_embeddings"]
        keys["rope.scaling.attn_factor"] = math.log(config["max_position_embeddings"], original) ** 0.5
        tensors |= {f"rope_factors_{name}.weight": np.array(scaling[f"{name}_factor"]) for name in ("long", "short")}
