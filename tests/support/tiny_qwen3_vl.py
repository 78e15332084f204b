"""Makes a tiny Qwen3 the decoder of a Qwen3-VL."""

import re

import numpy as np

SECTIONS = [8, 4, 4]
_SIZES = {"num_hidden_layers": 3, "rope_theta": 200.0}
DECODERS = {"qwen3_vl": ("qwen3", _SIZES), "qwen3_vl_moe": ("qwen3_moe", {**_SIZES, "moe_intermediate_size": 96})}


def text_config(family, qwen3):
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": SECTIONS}
    return qwen3 | {"model_type": family + "_text", "rope_scaling": rope}


def as_published(model):
    """The tensors, with each layer's experts in two stacks of (inputs, outputs)."""
    tensors = {name: values for name, values in model.tensors.items() if not re.search(r"experts\.\d", name)}
    experts = range(model.config["num_experts"])
    for at in {name.partition("experts.")[0] + "experts." for name in model.tensors.keys() - tensors.keys()}:
        gate, up, down = (
            np.stack([model.tensors[f"{at}{expert}.{role}_proj.weight"].T for expert in experts])
            for role in ("gate", "up", "down")
        )
        tensors |= {at + "gate_up_proj": np.concatenate([gate, up], axis=2), at + "down_proj": down}
    return tensors


def amend_gguf(file, config):
    file.architecture = file.architecture.replace("qwen3", "qwen3vl")
    file.keys["rope.dimension_sections"] = [*SECTIONS, 0]
    file.keys["n_deepstack_layers"] = len(config["vision_config"]["deepstack_visual_indexes"])


def save_with_whole_rope(vlm, path):
    """llama.cpp never turns the pairs that height and width leave over, unlike transformers. These leave none."""
    file = vlm.decoder_as_gguf()
    file.keys["rope.dimension_sections"] = [6, 5, 5, 0]
    return file.save(path)
