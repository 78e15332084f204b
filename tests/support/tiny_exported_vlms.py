"""Tiny exported vision-language models. Each weight has the node, name and file that optimum-intel gives it.

The nodes do not join up into a model, since only the uses of weights are read.
"""

import re
from dataclasses import replace

import numpy as np

from tests.support.tiny_exports import Graph
from tests.support.tiny_models import TinyModel

# The first that matches a tensor's name gives its graph, and what the match becomes in that.
_HOMES = [
    (r"(model\.)?visual\.patch_embed\.", "vision_embeddings", ""),
    (r"model\.visual\.pos_embed\.", "vision_embeddings_pos", ""),
    (r"(model\.)?visual\.", "vision_embeddings_merger", ""),
    (r"model\.(?=vision_model|connector)", "vision_embeddings", ""),
    (r"(?=vision_tower|multi_modal)", "vision_embeddings", "model."),
    (r"model\.embed_tokens\.", "text_embeddings", ""),
    (r"model\.", "language", "model.language_model."),
    ("", "language", ""),
]


def export_vlm(vlm, folder, stored_as="f32"):
    """Gives the model with the weights that the export stands for."""
    vlm.save(folder)
    (folder / "model.safetensors").unlink()
    graphs, tensors = {}, {"lm_head.weight": vlm.text.tensors["model.embed_tokens.weight"]} | vlm.text.tensors
    meant = {}
    for name, values in (tensors | vlm.tower).items():
        match, part, root = next((match, *home) for each, *home in _HOMES if (match := re.match(each, name)))
        less_one = vlm.family == "gemma3" and ("soft_emb" in name or (name in tensors and "norm" in name))
        graph = graphs.setdefault(part, Graph())
        meant[name] = _use(graph, root + name[match.end() :], values + less_one, stored_as) - less_one
    for part, graph in graphs.items():
        graph.save(folder, f"openvino_{part}_model")
    text = TinyModel(vlm.text.config, {name: meant[name] for name in tensors})
    config = vlm.config | {"tie_word_embeddings": False}
    return replace(vlm, config=config, text=text, tower={name: meant[name] for name in vlm.tower})


def _use(graph, name, values, stored_as):
    module, _, kind = name.rpartition(".")
    x = graph.node("Parameter", "x", shape=(-1,), element_type="f32")

    def use(module, op, node_type, *inputs, **settings):
        graph.node(node_type, f"{f'__module.{module}/' * bool(module)}aten::{op}/{node_type}", *inputs, **settings)

    if kind == "class_embedding":
        use(module, "expand", "Broadcast", graph.constant(values), x)
    elif values.ndim == 1:
        use(module, "layer_norm", "Add" if kind == "bias" else "Multiply", x, graph.constant(values[None, None]))
    elif values.ndim > 2:
        use(module, "_convolution", "Convolution", x, graph.constant(values))
    elif kind == "mm_input_projection_weight":
        weight, meant = graph.weight(name, np.ascontiguousarray(values.T), stored_as)
        use(module, "type_as", "MatMul", x, weight, transpose_b=True)
        return np.ascontiguousarray(meant.T)
    else:
        weight, values = graph.weight(name, values, stored_as)
        if module.endswith("position_embedding") and "vision_tower" in module:
            places, axis = graph.constant([range(len(values))], "i64"), graph.constant(0, "i64")
            table = graph.node("Gather", f"__module.{module}/ov_ext::embedding/Gather", weight, places, axis)
            use(module.removesuffix(".position_embedding"), "add", "Add", x, table)
        elif not module or module.endswith("position_embedding"):
            use(module, "embedding", "Gather", weight, x)
        else:
            use(module, "linear", "MatMul", x, weight, transpose_b=True)
    return values
