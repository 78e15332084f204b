"""What the exporter makes of Gemma 4's own tensors, in graphs of a few nodes."""

import numpy as np
import pytest

from relume.formats.exported.graph import read_graph
from relume.formats.exported.parts import read_parts
from relume.formats.files import ModelFile
from relume.sources.resolve import resolve
from relume.types.errors import ModelError
from tests.support.tiny_exports import Graph

CONFIG = {"model_type": "gemma4", "vision_config": {"use_clipped_linears": True}}
LAYER, TOWER = "__module.model.language_model.layers.0", "__module.model.model.vision_tower"
VECTOR = np.arange(1.0, 17)


def read(part, graph):
    files = ModelFile("m.xml", graph.xml()), ModelFile("m.bin", bytes(graph.constants))
    tensors = read_parts({part: read_graph(*files)}, CONFIG).tensors
    return {name: each.data.view(np.float32).reshape(each.shape).tolist() for name, each in tensors.items()}


@pytest.mark.parametrize("factor", [0.5, 1])
def test_a_layers_factor_is_read_or_is_one(factor):
    graph = Graph()
    x = graph.node("Parameter", "x")
    x = graph.node("Add", LAYER + "/aten::add/Add", x, x)
    if factor != 1:
        graph.node("Multiply", LAYER + "/aten::mul_/Multiply", x, graph.constant([[[factor]]]))
    assert read("language", graph) == {"model.layers.0.layer_scalar": [factor]}


@pytest.mark.parametrize("folded", [False, True])
def test_a_routers_scale_is_the_originals(folded):
    graph, at = Graph(), LAYER + ".router/aten::"
    x = graph.node("Parameter", "x")
    x = graph.node("Multiply", at + "mul/Multiply", x, graph.constant(VECTOR / 4 if folded else VECTOR))
    if not folded:
        x = graph.node("Multiply", at + "mul/Multiply_1", x, graph.constant(1 / 4))
    graph.node("Gather", at + "index/Gather", graph.constant([2, 3]), x)
    expected = {"model.layers.0.router.scale": VECTOR.tolist(), "model.layers.0.router.per_expert_scale": [2, 3]}
    assert read("language", graph) == expected


def test_the_towers_positions_and_standardisation():
    graph = Graph()
    x = graph.node("Parameter", "x")
    for name, table in ("Gather", [[1, 2]]), ("Gather_1", [[3, 4]]):
        graph.node("Gather", f"{TOWER}.patch_embedder/aten::embedding/{name}", graph.constant(table), x)
    scaled = graph.node("Multiply", None, x, graph.constant([2, 4]))
    graph.node("Add", TOWER + "/aten::mul/Multiply", scaled, graph.constant([-6, 20]))
    assert read("vision_embeddings", graph) == {
        "visual.vision_tower.patch_embedder.position_embedding_table": [[[1, 2]], [[3, 4]]],
        "visual.vision_tower.std_scale": [2, 4],
        "visual.vision_tower.std_bias": [3, -5],
    }


def test_bounds_are_found_by_their_place():
    graph = Graph()
    x = graph.node("Clamp", TOWER + ".q/aten::clamp/Minimum", graph.node("Parameter", "x"), min=-1, max=2)
    product = graph.node("MatMul", TOWER + ".k.linear/aten::linear/MatMul", x, graph.constant([[5]]), transpose_b=True)
    with pytest.raises(ModelError, match="without bounds on its output"):
        read("vision_embeddings", graph)
    graph.node("Clamp", None, product, min=-3, max=4)
    expected = {"linear.weight": [[5]], "input_min": [-1], "input_max": [2], "output_min": [-3], "output_max": [4]}
    assert read("vision_embeddings", graph) == {"visual.vision_tower.k." + k: v for k, v in expected.items()}


def test_per_layer_embeddings_have_a_graph_of_their_own(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma4"}')
    for part in ("language", "text_embeddings", "vision_embeddings"):
        for suffix in ("xml", "bin"):
            (tmp_path / f"openvino_{part}_model.{suffix}").touch()
    with pytest.raises(ModelError, match=r"lacks .*text_embeddings_per_layer_model\.xml"):
        resolve(tmp_path)
