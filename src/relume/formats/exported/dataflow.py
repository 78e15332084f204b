"""Follows a graph backwards through the steps of a Llama-like model. Any node that is not expected is refused."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume.formats.exported.graph import Graph, Node
from relume.formats.exported.modules import module_of
from relume.formats.exported.values import scalar_of, values_of
from relume.types.errors import ModelError

_LAYOUT = ("Convert", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Broadcast")
_LONGEST_LAYOUT = 16


def passed(node: Node) -> list[Node]:
    """The nodes before `node` that only arrange values, and last the one that computes them.

    AWQ's scales count among the former, since they are read with the weights.
    """
    nodes = [node]
    while node.inputs and (node.type in _LAYOUT or node.name.endswith("/awq_mul")) and len(nodes) < _LONGEST_LAYOUT:
        nodes.append(node := node.inputs[0])
    return nodes


def origin(node: Node) -> Node:
    return passed(node)[-1]


class Dataflow:
    """Each method takes the node that gives a step's result, and gives back the step's inputs."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.epsilons: set[float] = set()  # of the norms that have been passed

    def refusal(self, fault: str) -> ModelError:
        return ModelError(
            f"{self.graph.xml.name} has {fault}, so its graph does not tell Relume what config.json would. Only models "
            "like Llama, Mistral, Qwen2, Qwen3 and Phi-3 load from XML text; give the path of a folder with "
            "config.json (it may be on a file system in memory), or the bytes of a GGUF file"
        )

    def check(self, is_expected: object, node: Node) -> None:
        if not is_expected:
            raise self.refusal(f"an unexpected {node!r}")

    def inputs(self, node: Node, kind: str, count: int = 2) -> list[Node]:
        node = origin(node)
        self.check(node.type == kind and len(node.inputs) == count, node)
        return node.inputs

    def values(self, node: Node) -> NDArray[Any] | None:
        return values_of(self.graph, origin(node))

    def scalar(self, node: Node) -> float:
        value = scalar_of(self.graph, origin(node))
        self.check(value is not None and np.isfinite(value), node)
        return value or 0.0

    def beside_constant(self, node: Node, kind: str) -> tuple[Node, Node]:
        """The input that varies, and the one that does not."""
        varying, constant = sorted(self.inputs(node, kind), key=lambda each: origin(each).type == "Const")
        self.check(origin(constant).type == "Const", origin(node))
        return varying, constant

    def slice(self, node: Node) -> tuple[Node, float, float]:
        """Also where it starts and stops."""
        whole, start, stop, step, _ = self.inputs(node, "Slice", 5)
        self.check(self.scalar(step) == 1, origin(node))
        return whole, self.scalar(start), self.scalar(stop)

    def linear(self, node: Node, module: str) -> Node:
        node = origin(node)
        if node.type == "Add" and self._is_in(node, module):
            node = origin(self.beside_constant(node, "Add")[0])
        self.check(self._is_in(node, module), node)
        return origin(self.inputs(node, "MatMul")[0])

    def norm(self, node: Node, module: str) -> Node:
        """weight * x / sqrt(mean(x ** 2) + epsilon)"""
        self.check(self._is_in(origin(node), module), origin(node))
        x, inverse = self.inputs(self.beside_constant(node, "Multiply")[0], "Multiply")
        if origin(inverse).type == "Power":
            root, exponent = self.inputs(inverse, "Power")
            self.check(self.scalar(exponent) == -1, inverse)
        else:
            one, root = self.inputs(inverse, "Divide")
            self.check(self.scalar(one) == 1, inverse)
        mean, epsilon = self.beside_constant(self.inputs(root, "Sqrt", 1)[0], "Add")
        base, exponent = self.inputs(self.inputs(mean, "ReduceMean")[0], "Power")
        self.check(origin(base) is origin(x) and self.scalar(exponent) == 2, mean)
        self.epsilons.add(self.scalar(epsilon))
        return origin(x)

    @staticmethod
    def _is_in(node: Node, module: str) -> bool:
        return f".{module_of(node)}".endswith(f".{module}.")
