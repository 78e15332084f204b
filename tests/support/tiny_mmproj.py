"""Writes a tiny tower as an mmproj by llama.cpp's conventions. Most names come from the gguf package's table."""

import re

import gguf
import numpy as np

from tests.support.tiny_gemma4_tower import mmproj_tensors
from tests.support.tiny_vlms import GEMMA4S, HEADS, INNER, LAYERS, PATCH, TEXT_WIDTH, TILE, WIDTH

_PROJECTORS = {"llava": "mlp", "qwen2_vl": "qwen2vl_merger", "qwen2_5_vl": "qwen2.5vl_merger"}
_PROJECTORS |= dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "qwen4_moe"), "qwen3vl_merger")
_OWN_NAMES = {
    "visual.merger.norm": "v.post_ln",
    "visual.merger.linear_fc1": "mm.0",
    "visual.merger.linear_fc2": "mm.2",
    "multi_modal_projector.linear_1": "mm.0",
    "multi_modal_projector.linear_2": "mm.2",
    "vision_tower.vision_model.pre_layrnorm": "v.pre_ln",
    "vision_tower.vision_model.embeddings.class_embedding": "v.class_embd",
    "multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
}


def save_mmproj(model, path, older=False, projector=None, more_tensors=None):
    """`older` converters gave ffn_up and ffn_down each other's names, and Qwen a dummy for learnt positions."""
    family, writer = model.family, gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    bare = family == "gemma4_unified"
    if family in GEMMA4S:
        writer.add_clip_vision_projector_type("gemma4uv" if bare else "gemma4v")
    else:
        writer.add_clip_projector_type(projector or _PROJECTORS.get(family, family))
    writer.add_vision_projection_dim(TEXT_WIDTH)
    writer.add_vision_image_size(TILE)
    writer.add_vision_patch_size(PATCH)
    writer.add_vision_embedding_length(TEXT_WIDTH if bare else WIDTH)
    writer.add_vision_feed_forward_length(0 if bare else INNER)
    writer.add_vision_block_count(0 if bare else LAYERS - (family == "llava"))
    writer.add_vision_head_count(0 if bare else HEADS)
    writer.add_vision_attention_layernorm_eps(1e-5 if family == "llava" else 1e-6)
    writer.add_vision_image_mean(model.images["image_mean"])
    writer.add_vision_image_std(model.images["image_std"])
    if family in ("idefics3", "gemma3"):
        writer.add_vision_use_gelu(True)
        writer.add_vision_projector_scale_factor(2)
    if family == "idefics3":
        writer.add_vision_preproc_image_size(model.images["size"]["longest_edge"])
    if family in GEMMA4S:
        writer.add_vision_use_gelu(True)
    if family.startswith(("qwen3", "qwen4")):
        writer.add_vision_use_gelu(True)
        writer.add_vision_spatial_merge_size(2)
        deepstack = model.config["vision_config"]["deepstack_visual_indexes"]
        writer.add_vision_is_deepstack_layers([index in deepstack for index in range(LAYERS)])
        if size := model.images.get("size"):
            writer.add_vision_min_pixels(size["shortest_edge"])
            writer.add_vision_max_pixels(size["longest_edge"])
    if family.startswith("qwen2"):
        writer.add_vision_min_pixels(model.images["min_pixels"])
        writer.add_vision_max_pixels(model.images["max_pixels"])
    if family == "qwen2_5_vl":
        writer.add_vision_use_silu(True)
        writer.add_vision_n_wa_pattern(2)
        writer.add_uint32("clip.vision.window_size", model.config["vision_config"]["window_size"])
    tensors = dict(mmproj_tensors(model.tower, PATCH) if family in GEMMA4S else _tensors(model))
    for name, values in (tensors | (more_tensors or {})).items():
        if older:
            name = re.sub("ffn_(up|down)", lambda match: "ffn_up" if match[1] == "down" else "ffn_down", name)
        writer.add_tensor(name, np.ascontiguousarray(values))
    if older and family.startswith("qwen2"):
        writer.add_tensor("v.position_embd.weight", np.zeros((10, 10), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(model):
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, LAYERS)

    def named(name):
        stem = name.removesuffix(".weight").removesuffix(".bias")
        if tap := re.fullmatch(r"visual\.deepstack_merger_list\.(\d+)\.(?:linear_)?(.*)", name):
            return f"v.deepstack.{model.config['vision_config']['deepstack_visual_indexes'][int(tap[1])]}.{tap[2]}"
        if stem in _OWN_NAMES:
            return name.replace(stem, _OWN_NAMES[stem])
        return table.get_name(name, try_suffixes=(".weight", ".bias"))

    for name, values in model.tower.items():
        if model.family == "llava" and (f"layers.{LAYERS - 1}." in name or "post_layernorm" in name):
            continue
        name = name.replace("model.visual.", "visual.")
        if ".qkv." in name and model.family.startswith("qwen2"):
            for part, rows in zip("qkv", np.split(values, 3), strict=True):
                yield named(name.replace("qkv", part)), rows
        elif values.ndim == 5:
            yield from [(named(name), values[:, :, 0]), (named(name) + ".1", values[:, :, 1])]
        else:
            yield named(name), values + 1 if "soft_emb_norm" in name else values
