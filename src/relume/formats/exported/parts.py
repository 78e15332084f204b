"""An exported vision-language model, which is several graphs, as the tensors of the model that it was made from."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from relume.formats.checkpoint import Checkpoint
from relume.formats.exported import gemma4
from relume.formats.exported.constants import read_weight
from relume.formats.exported.graph import Graph, Node
from relume.formats.exported.modules import Use, module_of, read_common_use, read_tensors, read_vector
from relume.formats.exported.values import values_of
from relume.formats.exported.widening import widen_feed_forwards
from relume.formats.files import quoted
from relume.formats.tensors import StoredTensor

# Each graph names modules from its own root, which versions of the exporter wrap in different ways.
_WRAPPERS = re.compile(r"((model|language_model|text_model)\.)*")
_ROOTS = {
    "language": "model.",
    "text_embeddings": "model.embed_tokens.",
    "text_embeddings_per_layer": "model.",
    "vision_embeddings": "visual.",
    "vision_embeddings_merger": "visual.",
    "vision_embeddings_pos": "visual.pos_embed.",
}


def read_parts(graphs: Mapping[str, Graph], config: dict[str, Any]) -> Checkpoint:
    """`graphs` are keyed by part. They may be only the decoder's, or only the tower's."""
    roots = dict(_ROOTS)
    if "vision_embeddings_merger" in graphs:  # which then has all of the tower but its first convolution
        roots["vision_embeddings"] += "patch_embed."
    tensors: dict[str, StoredTensor] = {}
    for part, graph in graphs.items():
        for own_name, tensor in _read_part(part, graph, config).items():
            name = _WRAPPERS.sub("", own_name, count=1)
            name = name.removeprefix("embed_tokens.") if part == "text_embeddings" else name
            name = name if name.startswith("lm_head.") else roots[part] + name
            if name in tensors:
                raise graph.xml.damaged(f"it has a second {quoted(name)}")
            tensors[name] = replace(tensor, name=name)
    rescaled = any(graph.has_awq for graph in graphs.values())
    return Checkpoint("openvino", config, widen_feed_forwards(tensors), rescaled=rescaled)


def _read_part(part: str, graph: Graph, config: dict[str, Any]) -> dict[str, StoredTensor]:
    is_tower = part == "vision_embeddings"
    if gemma4.is_gemma4(config):
        return gemma4.read_tower(graph, config) if is_tower else gemma4.read_decoder(graph)
    return read_tensors(graph, _read_tower_use if is_tower else None)


def _read_tower_use(graph: Graph, use: Use) -> list[StoredTensor]:
    """CLIP and SigLIP always take every position, so the look-up is gone, or has only constants as its inputs."""
    node, module = use.node, module_of(use.node) or ""
    if module.endswith(".embeddings.") and node.type == "Broadcast":
        return [read_vector(graph, use.weight, module + "class_embedding")]
    if module.endswith(".embeddings.") and node.type == "Add":
        table = read_weight(graph, _whole_table(graph, use.weight), module + "position_embedding.weight")
        return [replace(table, shape=table.shape[1:]) if table.shape[:1] == (1,) else table]
    return read_common_use(graph, use)


def _whole_table(graph: Graph, node: Node) -> Node:
    if node.type != "Gather" or "::embedding/" not in node.name or len(node.inputs) != 3:
        return node
    rows = values_of(graph, node.inputs[1])
    # The constants of a model that is still on the hub are all zero.
    if rows is None or (rows.any() and not np.array_equal(rows, np.arange(len(rows)))):
        raise graph.not_understood(node, "that takes positions out of their order")
    return node.inputs[0]
