"""Follows a weight's path, from its constants through the nodes that decompress it. Any other node is refused."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from relume.formats.exported.graph import Graph, Node
from relume.formats.exported.integer_rows import Groups, IntegerRows, Integers, TransposedIntegerRows
from relume.formats.files import quoted
from relume.formats.rows import SourceRows, StoredRows
from relume.formats.tensors import StoredTensor, TensorType, to_float32
from relume.types.errors import ModelError

_FLOATS = {"f32": TensorType.F32, "f16": TensorType.F16, "bf16": TensorType.BF16}
_INTEGERS = {"u4": (4, False), "i4": (4, True), "u8": (8, False), "i8": (8, True)}  # bits, and whether signed
_LONGEST_PATH = 12
_MAX_RANK = 8
_MOST_COMPUTED = 1 << 16  # values of a vector on which arithmetic is done here

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class _Floats:
    shape: Shape
    type: TensorType
    data: NDArray[np.uint8]

    def values(self) -> NDArray[np.float32]:
        return to_float32(self.data, self.type)


@dataclass(frozen=True, slots=True)
class _Codes:
    """Integers that have no scale yet."""

    shape: Shape
    integers: Integers
    zeros: "_Codes | None" = None


@dataclass(frozen=True, slots=True)
class _Scaled:
    shape: Shape
    groups: Groups


@dataclass(frozen=True, slots=True)
class _ScaledColumns:
    """Each group runs down a column."""

    shape: Shape
    groups: Groups
    width: int


_Value = _Floats | _Codes | _Scaled | _ScaledColumns


def read_weight(graph: Graph, node: Node, name: str, floats: bool = False) -> StoredTensor:
    """What `node` makes of constants alone. Integers stay quantised, unless `floats` are wanted."""
    match _evaluate(graph, node, _LONGEST_PATH):
        case _Floats(shape, stored_as, data):
            return StoredTensor(name, stored_as, shape, data)
        case _Scaled(shape, groups) if shape:
            rows = IntegerRows.of(groups, shape, floats)
            return StoredTensor(name, rows.type, shape, groups.codes.data, rows)
    raise graph.not_understood(node, "that gives a weight with no scales along its rows")


def read_transposed(graph: Graph, node: Node, name: str) -> StoredTensor:
    """As `read_weight`, of a matrix that is stored as (inputs, outputs)."""
    rows: SourceRows
    match _evaluate(graph, node, _LONGEST_PATH):
        case _Floats((inputs, outputs), stored_as, data):
            rows = StoredRows(stored_as, inputs, outputs, data).transposed(1)
        case _ScaledColumns((inputs, outputs), groups, width) if width == outputs:
            data, rows = groups.codes.data, TransposedIntegerRows(groups.best_type(inputs), outputs, inputs, groups)
        case _:
            raise graph.not_understood(node, "that gives a transposed weight")
    return StoredTensor(name, rows.type, (outputs, inputs), data, rows)


def shape_of(graph: Graph, constant: Node) -> Shape:
    sizes = constant.settings.get("shape", "")
    return _numbers(graph, constant, sizes.split(",", _MAX_RANK) if sizes else [])


def _evaluate(graph: Graph, node: Node, steps_left: int) -> _Value:
    if node.type == "Const":
        return _read_constant(graph, node)
    operands = node.inputs[: 2 if node.type in ("Add", "Subtract", "Multiply") else 1]
    result = None
    if steps_left and node.settings.get("auto_broadcast", "numpy") == "numpy":
        # A second operand has a short path, or a few nodes that used each other twice would take for ever.
        steps = (steps_left - 1, min(steps_left - 1, 3))
        result = _apply(graph, node, [_evaluate(graph, *each) for each in zip(operands, steps, strict=False)])
    if result is None:
        raise graph.not_understood(node, "on the path of a weight")
    return result


def _apply(graph: Graph, node: Node, operands: list[_Value]) -> _Value | None:
    match node.type, *operands:
        case "Convert", _:
            # OpenVINO's CPU plug-in does not round to a narrower float on the way either.
            return operands[0] if node.settings.get("destination_type") in _FLOATS else None
        case _, _Floats() | _Scaled() | _ScaledColumns() as value if node.new_shape is not None:
            shape = _numbers(graph, node, node.new_shape)
            return replace(value, shape=shape) if math.prod(shape) == math.prod(value.shape) else None
        case "Subtract", _Codes(zeros=None) as codes, _Codes(zeros=None) as zeros:
            return replace(codes, zeros=zeros)
        case "Multiply", _Codes() as codes, _Floats() as scales:
            return _scaled(codes, scales)
        case "Add" | "Multiply", _Floats() as first, _Floats() as second:  # 1 + w or -rates, if they are not folded
            scalar, vector = sorted([first, second], key=lambda each: math.prod(each.shape))
            if math.prod(scalar.shape) == 1 and math.prod(vector.shape) <= _MOST_COMPUTED:
                values = (np.add if node.type == "Add" else np.multiply)(vector.values(), scalar.values())
                return _Floats(vector.shape, TensorType.F32, values.view(np.uint8))
    return None


def _scaled(codes: _Codes, scales: _Floats) -> _Scaled | _ScaledColumns | None:
    """None unless each scale, and each zero point, belongs to a run of codes along a row or down a column."""
    rank, integers = len(codes.shape), codes.integers
    along_rows = scales.shape in [codes.shape[:kept] + (1,) * (rank - kept) for kept in range(rank + 1)]
    if not along_rows and scales.shape != (*codes.shape[:-2], 1, *codes.shape[-1:]):
        return None
    zeros: Integers | int = integers.offset
    if given := codes.zeros:
        if (given.integers.bits, given.integers.signed) != (integers.bits, integers.signed):
            return None
        if math.prod(given.shape) == 1:  # older exports have symmetric weights so
            zeros = int(given.integers.unsigned(0, 1)[0])
        elif given.shape == scales.shape:
            zeros = given.integers
        else:
            return None
    factors = scales.data.view(np.float16) if scales.type is TensorType.F16 else scales.values()
    groups = Groups(integers, math.prod(codes.shape) // len(factors), factors, zeros)
    return _Scaled(codes.shape, groups) if along_rows else _ScaledColumns(codes.shape, groups, codes.shape[-1])


def _read_constant(graph: Graph, node: Node) -> _Floats | _Codes:
    element, shape = node.settings.get("element_type", ""), shape_of(graph, node)
    is_number = element == "i32" and math.prod(shape) == 1
    if not (element in _FLOATS or element in _INTEGERS or is_number):
        raise ModelError(
            f"{graph.xml.name} stores {quoted(node.name)} as {quoted(element)}, which Relume does not run; "
            "export the model with --weight-format int4, int8 or fp16"
        )
    start, size = _numbers(graph, node, [node.settings.get(key, "") for key in ("offset", "size")])
    bits = int(element.lstrip("bfiu"))
    if not 0 < size == -(-math.prod(shape) * bits // 8):
        raise graph.xml.damaged(f"{quoted(node.name)} has {size:,} bytes, which is not {element} with shape {shape}")
    data = graph.constants.view(node.name, start, size)
    if is_number:
        return _Floats(shape, TensorType.F32, data.view("<i4").astype(np.float32).view(np.uint8))
    if element in _FLOATS:
        return _Floats(shape, _FLOATS[element], data)
    return _Codes(shape, Integers(data, *_INTEGERS[element]))


def _numbers(graph: Graph, node: Node, texts: list[str]) -> Shape:
    if len(texts) > _MAX_RANK or not all(len(text) < 20 and text.strip().isdecimal() for text in texts):
        raise graph.xml.damaged(f"its {node!r} has no valid shape, offset or size")
    return tuple(map(int, texts))
