"""Converts a tiny model to GGUF by llama.cpp's conventions. Tensor names come from the gguf package's table."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from tests.support import families
from tests.support.tiny_models import TinyModel, head_size, is_stored_less_one, recurrent_layers
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, add_gguf_tokenizer

_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
_ARCHITECTURES |= {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
_INTERLEAVED = ("llama", "granite", "smollm3")
_DRAFTING = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
_DRAFTING |= {"norm": "shared_head_norm"}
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
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "full_attention_interval": "full_attention_interval",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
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
    """`keys` are those under the architecture's name. Tests may change all before saving."""

    architecture: str
    keys: dict
    tensors: dict[str, np.ndarray]
    more_tokens: Sequence[str] = ()  # control tokens, after the tiny tokenizer's own
    chat_template: str = CHAT_TEMPLATE

    def save(self, path, matrix_type="F32"):
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, value in self.keys.items():
            if isinstance(value, np.ndarray):
                kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
                writer.add_key_value(f"{self.architecture}.{key}", value.tolist(), *kinds)
                continue
            kind = (
                gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else gguf.GGUFValueType.get_type(value)
            )
            writer.add_key_value(f"{self.architecture}.{key}", value, kind)
        add_gguf_tokenizer(writer, self.more_tokens, self.chat_template)
        for name, values in self.tensors.items():
            stays_float = values.ndim in (1, 4) or re.search(
                r"ffn_gate_inp|position_embd|conv|\.bias$|ssm_(a|d|norm\.weight)$", name
            )
            type_name = "F32" if stays_float else matrix_type(name) if callable(matrix_type) else matrix_type
            stored_as = gguf.GGMLQuantizationType[type_name]
            if values.dtype != np.uint8:  # bytes are blocks already, of a type that the gguf package cannot encode
                values = gguf.quantize(np.ascontiguousarray(values, np.float32), stored_as)
            writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=stored_as)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return Path(path)


def to_gguf(model):
    family = families.BY_MODEL_TYPE.get(model.config["model_type"])
    return family.to_gguf(model) if family else llama_like_gguf(model)


def common_keys(config):
    return {key: config[name] for name, key in _KEYS.items() if name in config}


def llama_like_gguf(model):
    config = model.config
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    keys = common_keys(config)
    if architecture.startswith("qwen35"):
        model = _prepare_qwen3_5(model, keys)
        config = model.config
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


def _prepare_qwen3_5(model, keys):
    """Adds its keys, and returns the model with the names, the order of value heads and the rates of a GGUF."""
    config, rope = model.config, model.config["rope_parameters"]
    layers, drafting = config["num_hidden_layers"], config["mtp_num_hidden_layers"]
    keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    keys["rope.freq_base"], keys["rope.dimension_sections"] = rope["rope_theta"], [*rope["mrope_section"], 0]
    if drafting:
        keys["block_count"], keys["nextn_predict_layers"] = layers + drafting, drafting
    if "layer_types" in config:
        keys["attention.recurrent_layers"] = recurrent_layers(config) + [False] * drafting
    tensors = {}
    for name, values in model.tensors.items():
        name = name.replace("mtp.layers.0.", f"model.layers.{layers}.").replace("dt_bias", "dt_proj.bias")
        if name.startswith("mtp."):
            name = f"blk.{layers}.nextn.{_DRAFTING[name.split('.')[1]]}.weight"
        values = -np.exp(values) if "A_log" in name else values.squeeze()
        tensors[name] = _tile_value_heads(config, name, values) if "linear_attn" in name else values
    return TinyModel(config | {"partial_rotary_factor": rope["partial_rotary_factor"], "rope_scaling": rope}, tensors)


def _tile_value_heads(config, name, values):
    """transformers keeps the value heads of a key head together, and GGUF deals them out in turn."""
    heads, key_heads, size = (config[f"linear_{key}"] for key in ("num_value_heads", "num_key_heads", "value_head_dim"))
    if name.endswith("norm.weight"):
        return values
    axis = 1 if "out_proj" in name else 0
    order = np.arange(values.shape[axis])
    of_values = order[-heads * size :]  # they come last; a tensor with one entry a head is taken whole
    of_values[:] = of_values.reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).flatten()
    return values.take(order, axis)


def _tensors(model, architecture, layers):
    known = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], layers)
    tensors = {}
    for name, values in with_experts_stacked(model.tensors).items():
        if architecture in _INTERLEAVED and re.search(r"\.[qk]_proj\.", name):
            halves = values.reshape(-1, 2, head_size(model.config) // 2, *values.shape[1:])
            values = np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(values.shape)
        elif is_stored_less_one(name, model.config["model_type"]):
            values = values + 1
        elif architecture == "gpt2" and ".h." in name:
            values = values.T
        tensors[name if ".nextn." in name else names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    return tensors


def with_experts_stacked(tensors):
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
