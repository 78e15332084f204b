"""Gemma 4's graphs, in which some of the original's tensors have become scalars, settings of nodes or other vectors."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relume.formats.exported.constants import read_weight
from relume.formats.exported.graph import Graph, Node
from relume.formats.exported.modules import Use, module_of, read_common_use, read_tensors, read_vector
from relume.formats.exported.values import scalar_of
from relume.formats.tensors import StoredTensor, TensorType, to_float32

_LAYER = re.compile(r"(.*\.)?layers\.\d+\.")
_POSITIONS = "vision_tower.patch_embedder.position_embedding_table"
_AXES = {"Gather": _POSITIONS + ".columns", "Gather_1": _POSITIONS + ".rows"}  # by the look-up's name
_SCALE, _BIAS = "vision_tower.std_scale", "vision_tower.std_bias"

Tensors = dict[str, StoredTensor]


def is_gemma4(config: dict[str, Any]) -> bool:
    return str(config.get("model_type")).startswith("gemma4")


def read_decoder(graph: Graph) -> Tensors:
    """A layer ends with a sum and a factor. OpenVINO drops a factor of one."""
    factors: dict[str, float] = {}
    for node in graph.nodes:
        if node.type == "Add" and _LAYER.fullmatch(layer := module_of(node) or ""):
            factors[layer] = factors.get(layer, 1.0) * _factor(graph, node.users)
    scalars = [_floats(layer + "layer_scalar", [factor]) for layer, factor in factors.items()]
    return read_tensors(graph, _read_decoder_use) | {each.name: each for each in scalars}


def read_tower(graph: Graph, config: dict[str, Any]) -> Tensors:
    tensors = read_tensors(graph, _read_tower_use)
    tables = [_values(tensors.pop(name)) for name in _AXES.values() if name in tensors]
    if len(tables) == len(_AXES) and tables[0].shape == tables[1].shape:
        tensors[_POSITIONS] = _floats(_POSITIONS, tables)
    if _SCALE in tensors and _BIAS in tensors and tensors[_SCALE].shape == tensors[_BIAS].shape:
        # OpenVINO has multiplied out (x - bias) * scale.
        scale, offset = _values(tensors[_SCALE]), _values(tensors[_BIAS])
        tensors[_BIAS] = _floats(_BIAS, np.divide(-offset, scale, out=np.zeros_like(scale), where=scale != 0))
    vision = config.get("vision_config")
    if isinstance(vision, dict) and vision.get("use_clipped_linears"):
        tensors |= {each.name: each for node in graph.nodes for each in _bounds(graph, node)}
    return tensors


def _read_decoder_use(graph: Graph, use: Use) -> list[StoredTensor]:
    node, module = use.node, module_of(use.node) or ""
    if module.endswith(".router.") and node.type == "Gather":
        return [read_vector(graph, use.weight, module + "per_expert_scale")]
    if module.endswith(".router.") and node.type == "Multiply" and not node.name.endswith("/awq_mul"):
        # The router also divides by the root of its width, which OpenVINO folds into this vector if it can.
        scale = _values(read_vector(graph, use.weight, module + "scale"))
        return [_floats(module + "scale", scale * _factor(graph, [*node.inputs, *node.users]) * scale.size**0.5)]
    return read_common_use(graph, use)


def _factor(graph: Graph, nodes: list[Node]) -> float:
    """Of those among `nodes` that multiply by a scalar."""
    scalars = (scalar_of(graph, source) for node in nodes if node.type == "Multiply" for source in node.inputs)
    return math.prod(each for each in scalars if each is not None)


def _read_tower_use(graph: Graph, use: Use) -> list[StoredTensor]:
    node, module = use.node, module_of(use.node) or ""
    match node.type, use.port:
        case "Gather", 0 if module.endswith(".patch_embedder.") and (name := _AXES.get(node.name.rpartition("/")[2])):
            return [read_weight(graph, use.weight, name, floats=True)]
        case "Gather", 0 if module.endswith(".embed_vision."):  # the 12B's, whose columns and rows take turns
            table = read_weight(graph, use.weight, module + "pos_embedding")
            is_pairs = len(table.shape) == 2 and table.shape[0] % 2 == 0
            return [replace(table, shape=(table.shape[0] // 2, 2, table.shape[1])) if is_pairs else table]
        case "Multiply", _ if not module and any(map(_standardises, node.users)):
            return [read_vector(graph, use.weight, _SCALE)]
        case "Add", _ if _standardises(node):
            return [read_vector(graph, use.weight, _BIAS)]
        case "MatMul", 1 if "/aten::cat/" in node.name and node.flag("transpose_b"):  # it has the last step's name
            return [read_weight(graph, use.weight, "embed_vision.embedding_projection.weight")]
    return read_common_use(graph, use)


def _standardises(node: Node) -> bool:
    return node.type == "Add" and (module_of(node) or "").endswith(".vision_tower.")


def _bounds(graph: Graph, product: Node) -> Iterator[StoredTensor]:
    """Matrices with the same input may share a clamp, so its place tells whose it is, and its name does not."""
    module = module_of(product) or ""
    if product.type != "MatMul" or not module.endswith(".linear."):
        return
    for side, neighbours in ("input", product.inputs[:1]), ("output", product.users):
        try:
            [clamp] = [node for node in neighbours if node.type == "Clamp"]
            bounds = {end: float(clamp.settings[end]) for end in ("min", "max")}
        except (KeyError, ValueError):
            raise graph.not_understood(product, f"without bounds on its {side}") from None
        yield from (_floats(f"{module.removesuffix('linear.')}{side}_{end}", [each]) for end, each in bounds.items())


def _values(tensor: StoredTensor) -> NDArray[np.float32]:
    return to_float32(tensor.built.read() if tensor.built else tensor.data, tensor.type).reshape(tensor.shape)


def _floats(name: str, values: ArrayLike) -> StoredTensor:
    with np.errstate(over="ignore"):  # an open bound is the largest double
        array = np.asarray(values, np.float32)
    return StoredTensor(name, TensorType.F32, array.shape, array.ravel().view(np.uint8))
