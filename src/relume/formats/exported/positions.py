"""How a graph's attention treats positions: its rope and its mask, as config.json would state them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume.formats.exported.dataflow import Dataflow, origin
from relume.formats.exported.graph import Node

_BASE = 10000.0  # any would do, since each frequency is stated as a factor on this one's
_LONGEST_FORMULA = 4
_MOST_MASK_NODES = 1000
_MOST_MASK_NUMBERS = 64  # in one constant, which is a shape or a bound
_COMPARISONS = ("Greater", "GreaterEqual", "Less", "LessEqual")
_AXES, _NO_END = 4, 2**31 - 1  # a mask's other whole numbers are an axis or a size of one, or an open end


def read_rope(flow: Dataflow, node: Node) -> tuple[Node, dict[str, Any]]:
    """x * cos + [-second half, first half] * sin. Gives x, and `rope_parameters` with the rope's `width`."""
    kept = None
    if origin(node).type == "Concat":  # the rest of a head is not turned
        node, rest = flow.inputs(node, "Concat")
        kept = flow.slice(rest)
    straight, crossed = flow.inputs(node, "Add")
    (x, cosines), (swapped, sines) = flow.inputs(straight, "Multiply"), flow.inputs(crossed, "Multiply")
    negated, first = flow.inputs(swapped, "Concat")
    second, sign = flow.beside_constant(negated, "Multiply")
    (angles, scale), sine_table = _table(flow, cosines, "Cos"), _table(flow, sines, "Sin")
    half, again = map(origin, flow.inputs(angles, "Concat"))
    flow.check(flow.scalar(sign) == -1 and sine_table == (angles, scale) and half is again, node)
    frequencies, positions = flow.inputs(half, "MatMul")
    flow.check(origin(positions).type == "Parameter", origin(positions))
    limits: list[float] = []
    with np.errstate(all="ignore"):
        short, long = (_evaluate(flow, frequencies, is_long, limits) for is_long in (False, True))
    pairs = len(short)
    flow.check(len(long) == pairs > 0 and all(np.all(each > 0) for each in (short, long)), half)
    flow.check(flow.slice(first) == (x, 0, pairs) and flow.slice(second)[:2] == (x, pairs), swapped)
    if x.type == "Slice":
        x, start, stop = flow.slice(x)
        flow.check(start == 0 and stop >= 2 * pairs, x)
    flow.check(kept is None or kept[:2] == (x, 2 * pairs), node)
    plain = _BASE ** -np.linspace(0, 1, pairs, endpoint=False)
    rope = {"rope_type": "longrope", "rope_theta": _BASE, "attention_factor": scale, "width": 2 * pairs}
    rope |= {"short_factor": (plain / short).tolist(), "long_factor": (plain / long).tolist()}
    return x, rope | ({"original_max_position_embeddings": int(limits[0])} if limits else {})


def _table(flow: Dataflow, node: Node, kind: str) -> tuple[Node, float]:
    """The angles, and the factor that YaRN and LongRoPE put on their cosines and sines."""
    scale = 1.0
    if origin(node).type == "Multiply":
        node, factor = flow.beside_constant(node, "Multiply")
        scale = flow.scalar(factor)
    return origin(flow.inputs(node, kind, 1)[0]), scale


def _evaluate(flow: Dataflow, node: Node, is_long: bool, limits: list[float], depth: int = 0) -> NDArray[np.float64]:
    """Frequencies are constant, unless LongRoPE chooses them by a sequence's length. `limits` gets that length."""
    node = origin(node)
    if (values := flow.values(node)) is not None:
        return values.astype(np.float64)
    flow.check(depth < _LONGEST_FORMULA, node)
    if node.type == "Select":
        condition, *choices = flow.inputs(node, "Select", 3)
        comparison = origin(condition).type
        flow.check(comparison in ("Greater", "LessEqual"), origin(condition))
        limits.append(flow.scalar(flow.inputs(condition, comparison)[1]))
        return _evaluate(flow, choices[is_long != (comparison == "Greater")], is_long, limits, depth + 1)
    operations = {"Multiply": np.multiply, "Divide": np.divide, "Power": np.power}
    flow.check(node.type in operations, node)
    left, right = (_evaluate(flow, each, is_long, limits, depth + 1) for each in flow.inputs(node, node.type))
    flow.check(len(left) == len(right) or 1 in (len(left), len(right)), node)
    return np.asarray(operations[node.type](left, right))


def read_window(flow: Dataflow, mask: Node) -> int:
    """0 for a mask that is only causal. Any whole number in it that is not understood may be a window or a chunk."""
    nodes, window = [mask], 0
    for node in nodes:  # which grows
        flow.check(len(nodes) < _MOST_MASK_NODES and node.type not in ("Mod", "FloorMod"), node)
        if node.type != "ShapeOf":
            nodes += [each for each in dict.fromkeys(node.inputs) if each not in nodes]
    flow.check(any(node.type in _COMPARISONS for node in nodes), mask)
    for node in nodes:
        for source in node.inputs:
            values = flow.values(source) if source.type == "Const" else None
            if values is None or values.dtype.kind != "i":
                continue
            flow.check(values.size <= _MOST_MASK_NUMBERS, source)
            if not any(_AXES < abs(n) < _NO_END for n in values.tolist()):
                continue
            # Keys are seen if key > query - window, or hidden if key <= query - window.
            size = {"Add": -1, "Subtract": 1}.get(node.type, 0) * flow.scalar(source)
            is_bound = all(user.type in ("Greater", "LessEqual") and user.inputs[1:] == [node] for user in node.users)
            flow.check(size > 0 and is_bound and not window, node)
            window = int(size)
    return window
