"""Gives a graph's weights the names that they had in the original model.

Most constants have lost their names, but the node that uses one is called after the PyTorch module that it came from:
`__module.model.norm/aten::mul/Multiply_1`. Every use of a weight either becomes a tensor, which a family must then
take, or is refused here.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from relume.formats.exported.constants import read_transposed, read_weight, shape_of
from relume.formats.exported.graph import Graph, Node
from relume.formats.exported.own_weights import LOG_RATES, name_stack, name_vector
from relume.formats.files import quoted
from relume.formats.tensors import INPUT_SCALE, StoredTensor, TensorType, to_float32
from relume.types.errors import ModelError

_SCOPE = re.compile(r"(?:__module\.([\w.]+)/)?\w+::(\w+)/")
_INDEX_TYPES = ("i64", "i32", "u64", "u32", "boolean")  # of shapes, positions and masks
_ROUNDING_ACTIVATIONS = ("FakeQuantize", "FakeConvert")
_CAST_LOGITS = "aten::to/Convert"  # where a model casts its logits, the last product takes the cast's name
_MOST_REUSE = 4  # equal constants share their bytes, by which a small file could ask for any amount of memory


class Use(NamedTuple):
    """A node that takes a weight, beside something that depends on the model's inputs."""

    node: Node
    port: int

    @property
    def weight(self) -> Node:
        return self.node.inputs[self.port]


Reader = Callable[[Graph, Use], list[StoredTensor]]


def module_of(node: Node) -> str | None:
    """Its path, with a dot after it. Empty for the outermost module, and None for a node that OpenVINO has made."""
    scope = _SCOPE.match(node.name)
    return scope and (f"{scope[1]}." if scope[1] else "")


def read_tensors(graph: Graph, read_use: Reader | None = None) -> dict[str, StoredTensor]:
    """`read_use` stands in for `read_common_use`, for a model that has uses of its own."""
    tensors: dict[str, StoredTensor] = {}
    for use in _uses(graph):
        for tensor in (read_use or read_common_use)(graph, use):
            if not is_same(tensors.setdefault(tensor.name, tensor), tensor):
                raise graph.not_understood(use.node, f"that takes a second {quoted(tensor.name)}")
    if sum(tensor.data.size for tensor in tensors.values()) > _MOST_REUSE * graph.constants.size:
        raise graph.xml.damaged(f"its weights are over {_MOST_REUSE} times the size of {graph.constants.name}")
    return tensors


def is_same(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether both are the same constants, as tied weights are."""

    def places(tensor: StoredTensor) -> list[object]:
        parts = tensor.built.spent(0, tensor.built.rows) if tensor.built else [tensor.data]
        return [tensor.type, tensor.shape, *(part.ctypes.data for part in parts)]

    return first is second or places(first) == places(second)


def read_common_use(graph: Graph, use: Use) -> list[StoredTensor]:
    """Linear layers, embeddings, convolutions, norms, AWQ's scales and `own_weights`."""
    node, module = use.node, module_of(use.node)
    if node.type == "Multiply" and node.name.endswith("/awq_mul"):
        return [_input_scale(graph, node, use.weight)]
    if module and ("rotary" in module or (module.endswith(".pos_emb.") and node.type == "MatMul" and not use.port)):
        return []  # config.json gives a rope's frequencies
    if name := name_vector(node, module):
        vector = read_vector(graph, use.weight, name)
        return [_log_rates(vector) if name.endswith(LOG_RATES) else vector]
    match node.type, use.port:
        case "MatMul" | "GroupedMatMul", 1 if _is_by_rows(node) and (name := name_stack(node, module)):
            return [read_weight(graph, use.weight, name)]
        case "MatMul", 1 if node.name == _CAST_LOGITS and node.flag("transpose_b"):
            return [read_weight(graph, use.weight, "lm_head.weight")]
        case "MatMul", 1 if module is not None and node.flag("transpose_b"):
            return [read_weight(graph, use.weight, module + "weight")]
        case "MatMul", 1 if module is not None and "::conv1d/" in node.name:  # GPT-2's, which are (inputs, outputs)
            return [read_transposed(graph, use.weight, module + "weight")]
        case "Gather", 0 if module is not None and "::embedding/" in node.name:
            return [read_weight(graph, use.weight, module + "weight")]
        case "Convolution" | "GroupConvolution", 1 if module is not None:
            return [read_weight(graph, use.weight, module + "weight", floats=True)]
        case "Multiply" | "Add", _ if module is not None:
            return [read_vector(graph, use.weight, module + ("bias" if node.type == "Add" else "weight"))]
    raise graph.not_understood(node, "that takes a weight")


def read_vector(graph: Graph, node: Node, name: str) -> StoredTensor:
    """Floats, without the dimensions of one that the exporter has added."""
    tensor = read_weight(graph, node, name, floats=True)
    data = tensor.built.read().ravel() if tensor.built else tensor.data
    return replace(tensor, shape=tuple(size for size in tensor.shape if size != 1) or (1,), data=data, built=None)


def _is_by_rows(product: Node) -> bool:
    """Whether its weights are (outputs, inputs)."""
    return product.type == "GroupedMatMul" or product.flag("transpose_b")


def _log_rates(rates: StoredTensor) -> StoredTensor:
    with np.errstate(all="ignore"):  # a model on the hub is first read as zeros
        logs = np.log(-to_float32(rates.data, rates.type))
    return replace(rates, type=TensorType.F32, data=logs.view(np.uint8))


def _input_scale(graph: Graph, node: Node, weight: Node) -> StoredTensor:
    """AWQ puts it after an activation. Products of columns commute, so it counts as the next matrix's."""
    user = node
    while user.type == "Multiply" and len(user.users) == 1:
        user = user.users[0]
    module = module_of(user)
    if user.type in ("MatMul", "GroupedMatMul") and name_stack(user, module):
        raise ModelError(
            f"{graph.xml.name} has AWQ's scales inside its stacked experts ({node!r}), where Relume cannot apply them; "
            "export the model without --awq"
        )
    if user.type != "MatMul" or module is None or user.flag("transpose_a"):
        raise graph.not_understood(node, "whose result goes to more than the input of one matrix")
    return read_vector(graph, weight, module + INPUT_SCALE)


def _uses(graph: Graph) -> Iterator[Use]:
    fixed: set[Node] = set()  # those that do not depend on the model's inputs
    numbers: set[Node] = set()  # of those, all but shapes and indices
    weights: set[Node] = set()  # of those, all but scalars, such as an epsilon, which config.json gives
    for node in graph.nodes:
        if node.type in _ROUNDING_ACTIVATIONS:
            raise graph.not_understood(node, "to quantise activations")
        if node.type == "Const":
            fixed.add(node)
            if node.settings.get("element_type") not in _INDEX_TYPES:
                numbers.add(node)
                if math.prod(shape_of(graph, node)) > 1:
                    weights.add(node)
        elif node.inputs and fixed.issuperset(node.inputs):
            fixed.add(node)
            for kind in (numbers, weights) if node.type != "ShapeOf" else ():
                if not kind.isdisjoint(node.inputs):
                    kind.add(node)
        else:
            taken = numbers if "::linear/" in node.name else weights  # a layer with one output has a scalar bias
            yield from (Use(node, port) for port, source in enumerate(node.inputs) if source in taken)
