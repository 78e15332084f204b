"""Constants that are settings or text, and not weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume.formats.exported.graph import Graph, Node
from relume.formats.files import quoted
from relume.formats.tensors import TensorType, to_float32

_TYPES = {"i64": "<i8", "i32": "<i4", "u8": "u1", "boolean": "u1", "f32": "<f4", "f16": "<f2", "bf16": "<u2"}


def values_of(graph: Graph, node: Node) -> NDArray[Any] | None:
    """Flat. None if the node is not a constant of a plain type."""
    while node.type == "Convert" and node.inputs:
        node = node.inputs[0]
    element = node.settings.get("element_type")
    if node.type != "Const" or element not in _TYPES:
        return None
    place, dtype = [node.settings.get(key, "") for key in ("offset", "size")], np.dtype(_TYPES[element])
    if not all(len(each) < 20 and each.isdecimal() for each in place) or int(place[1]) % dtype.itemsize:
        raise graph.xml.damaged(f"{quoted(node.name)} has no valid offset or size")
    is_empty = node.settings.get("shape") == "0"  # it is written as a byte all the same
    data = graph.constants.view(node.name, int(place[0]), 0 if is_empty else int(place[1]))
    return to_float32(data, TensorType.BF16) if element == "bf16" else data.view(dtype)


def scalar_of(graph: Graph, node: Node) -> float | None:
    values = values_of(graph, node)
    return None if values is None or values.size != 1 else float(values[0])
