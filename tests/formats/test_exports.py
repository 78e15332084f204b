"""The reader of OpenVINO's format, on graphs of a few nodes."""

import gguf
import numpy as np
import pytest

from relume.formats.exported import graph as limits
from relume.formats.exported.graph import read_graph
from relume.formats.exported.modules import read_tensors
from relume.formats.files import ModelFile
from relume.formats.rows import rows_of
from relume.formats.tensors import GGUF_TYPES
from relume.types.errors import ModelError
from tests.support.kernels import values_with_zero_points
from tests.support.tiny_exports import Compression, Graph

PRODUCT = "__module.layer/aten::linear/MatMul"


def read(xml, constants):
    return read_tensors(read_graph(ModelFile("m.xml", xml), ModelFile("m.bin", bytes(constants))))


def one_layer(stored_as=Compression(4, 64), columns=256, on_weight=None, on_input=None):  # noqa: B008
    """A graph, and the values of its one matrix. The functions may add nodes."""
    graph = Graph()
    x = graph.node("Parameter", "x", shape=(1, columns), element_type="f32")
    weight, values = graph.weight("w", np.random.default_rng(0).standard_normal((37, columns), np.float32), stored_as)
    inputs = on_input(graph, x) if on_input else x, on_weight(graph, weight) if on_weight else weight
    graph.node("Result", None, graph.node("MatMul", PRODUCT, *inputs, transpose_b=True))
    return graph, values


def values_of(data, stored_as):
    if stored_as in GGUF_TYPES:
        return gguf.dequantize(data, gguf.GGMLQuantizationType[stored_as.name])
    return values_with_zero_points(data, stored_as)


@pytest.mark.parametrize(
    ("stored_as", "columns", "expected"),
    [
        *((name.lower(), 256, name) for name in ("F32", "F16", "BF16")),
        *((Compression(4, 128, symmetric), 256, "Q4_Z128") for symmetric in (False, True)),
        *((Compression(4, 64, symmetric), 192, "Q4_Z64") for symmetric in (False, True)),
        (Compression(4, 256), 512, "Q4_Z128"),
        (Compression(4), 192, "Q4_Z64"),
        (Compression(4, 32), 96, "Q5_0"),
        (Compression(4, 32, symmetric=True), 96, "Q4_0"),
        *((Compression(4, 16, symmetric), 48, "Q4_Z16") for symmetric in (False, True)),
        (Compression(4, 48), 96, "Q4_Z16"),
        (Compression(4, 8), 48, "F32"),
        (Compression(4), 75, "F32"),
        (Compression(8), 192, "Q8_Z64"),
        (Compression(8, 64), 192, "Q8_Z64"),
        (Compression(8, symmetric=True), 96, "Q8_0"),
        (Compression(8), 75, "F32"),
    ],
)
def test_weights_lose_nothing(stored_as, columns, expected):
    graph, values = one_layer(stored_as, columns)
    rows = rows_of(read(graph.xml(), graph.constants)["layer.weight"])
    assert rows.type.name == expected
    for start, stop in [(0, 37), (5, 6), (17, 37)]:
        np.testing.assert_array_equal(values_of(rows.read(start, stop), rows.type), values[start:stop])


@pytest.mark.parametrize(("bits", "groups"), [(4, 2), (8, 1)])
def test_gpt2s_weights_are_transposed_without_loss(bits, groups):
    graph, rng = Graph(), np.random.default_rng(0)
    codes, zeros = (rng.integers(0, 2**bits, (groups, size, 37)) for size in (64, 1))
    scales = rng.standard_normal(zeros.shape).astype(np.float16)
    parts = (graph.convert(graph.constant(each, f"u{bits}"), "f16") for each in (codes, zeros))
    weight = graph.node("Multiply", None, graph.node("Subtract", None, *parts), graph.constant(scales, "f16"))
    name = "__module.layer/ov_ext::conv1d/MatMul"
    graph.node("MatMul", name, graph.node("Parameter", "x"), graph.reshape(weight, groups * 64, 37))
    rows = rows_of(read(graph.xml(), graph.constants)["layer.weight"])
    assert rows.type.name == f"Q{bits}_Z64"
    expected = ((codes - zeros) * scales).reshape(-1, 37).T
    np.testing.assert_array_equal(values_of(rows.read(5, 36), rows.type), expected[5:36])


@pytest.mark.parametrize("mixer", ["mamba", "mixer"])
def test_a_recurrent_layers_own_vectors_are_told_apart(mixer):
    graph, values = Graph(), np.arange(1, 7, dtype=np.float32)
    x, at = graph.node("Parameter", "x"), f"__module.layers.0.{mixer}/aten::"
    steps = graph.node(
        "SoftPlus", at + "softplus/SoftPlus", graph.node("Add", at + "add/Add", x, graph.constant(values))
    )
    rates = graph.node("Multiply", None, graph.constant(np.exp(values / 2)), graph.convert(graph.constant(-1, "i32")))
    graph.node("Multiply", None, rates, steps)
    graph.node("Multiply", at + "mul/Multiply", x, graph.constant(3 * values[:, None]))
    taps = graph.node("GroupConvolution", at + "conv/Conv", x, graph.constant(values.reshape(3, 1, 1, 2)))
    graph.node("Add", at + "conv/Add", taps, graph.constant(4 * values))
    tensors = read(graph.xml(), graph.constants)
    factors = {"dt_bias": 1, "A_log": 0.5, "D": 3, "conv1d.weight": 1, "conv1d.bias": 4}
    assert tensors.keys() == {f"layers.0.{mixer}.{name}" for name in factors}
    for name, factor in factors.items():
        np.testing.assert_allclose(tensors[f"layers.0.{mixer}.{name}"].data.view(np.float32), factor * values, 1e-6)


def test_nemotrons_experts_have_no_gate_and_its_logits_are_cast():
    graph, at = Graph(), "__module.layers.0.mixer."
    x, stack = graph.node("Parameter", "x"), np.ones((2, 4, 4))
    graph.node("Add", at + "gate/aten::add/Add", graph.node("Sigmoid", None, x), graph.constant([1, 2]))
    up = graph.node("GroupedMatMul", at + "experts/aten::_grouped_mm/MatMul", x, graph.constant(stack))
    squared = graph.node("Power", None, graph.node("ReLU", None, up), graph.constant(2))
    x = graph.node("GroupedMatMul", at + "experts/aten::_grouped_mm/MatMul_1", squared, graph.constant(2 * stack))
    graph.node("MatMul", "aten::to/Convert", x, graph.constant(3 * stack[0]), transpose_b=True)
    assert {name: each.data.view(np.float32)[0] for name, each in read(graph.xml(), graph.constants).items()} == {
        "layers.0.mixer.gate.e_score_correction_bias": 1,
        "layers.0.mixer.experts.up_proj": 1,
        "layers.0.mixer.experts.down_proj": 2,
        "lm_head.weight": 3,
    }


@pytest.mark.parametrize("change", [lambda xml: b"\xef\xbb\xbf" + xml, lambda xml: xml.replace(b"><", b">\r\n<")])
def test_an_editors_byte_order_mark_and_line_ends_change_nothing(change):
    graph, values = one_layer()
    rows = rows_of(read(change(graph.xml()), graph.constants)["layer.weight"])
    np.testing.assert_array_equal(values_of(rows.read(), rows.type), values)


def test_older_exports_have_one_zero_point_for_symmetric_weights():
    graph, codes = Graph(), np.arange(64).reshape(2, 1, 32) % 16
    parts = (graph.convert(graph.constant(each, "u4"), "f16") for each in (codes, [8]))
    weight = graph.node("Multiply", None, graph.node("Subtract", None, *parts), graph.constant([[[2]], [[3]]], "f16"))
    graph.node("MatMul", PRODUCT, graph.node("Parameter", "x"), graph.reshape(weight, 2, 32), transpose_b=True)
    rows = rows_of(read(graph.xml(), graph.constants)["layer.weight"])
    assert rows.type.name == "Q4_0"
    np.testing.assert_array_equal(values_of(rows.read(), rows.type), (codes[:, 0] - 8) * [[2], [3]])


def vector(graph):
    return graph.constant(np.arange(256)[None])


def doubled_again_and_again(graph, weight):
    for _ in range(40):
        weight = graph.node("Add", "odd", weight, weight)
    return weight


def scaled_for_two(graph, x):
    x = graph.node("Multiply", "odd/awq_mul", x, vector(graph))
    graph.node("Result", None, x)
    return x


@pytest.mark.parametrize(
    "change",
    [
        {"on_weight": lambda graph, weight: graph.node("Negative", "odd", weight)},
        {"on_weight": lambda graph, weight: graph.node("Multiply", "odd", weight, graph.constant(2))},
        {"on_weight": lambda graph, weight: graph.node("Add", "odd", weight, vector(graph))},
        {"on_weight": lambda graph, weight: graph.node("Convert", "odd", weight, destination_type="f8e4m3")},
        {"on_weight": lambda graph, weight: graph.node("Reshape", "odd", weight, shape=(37, 128))},
        {"on_weight": doubled_again_and_again},
        {"on_input": lambda graph, x: graph.node("Multiply", "odd/nncf_smooth_quant", x, vector(graph))},
        {"on_input": lambda graph, x: graph.node("MatMul", "odd", x, graph.constant(np.eye(256)), transpose_b=True)},
        {"on_input": lambda graph, x: graph.node("FakeQuantize", "odd", x, *[graph.constant(1)] * 4)},
        {"on_input": scaled_for_two},
    ],
)
def test_a_node_that_is_not_understood_is_refused_by_name(change):
    graph, _ = one_layer(**change)
    with pytest.raises(ModelError, match=r"node 'odd.*which Relume does not understand"):
        read(graph.xml(), graph.constants)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"u4"', b'"nf4"', "stores 'w' as 'nf4'"),
        (b'transpose_b="true"', b'transpose_b="false"', "does not understand"),
        (b'shape="37, 4, 1"', b'shape="1, 37, 4"', "does not understand"),
        (b'shape="37, 4, 64"', b'shape="37, 4, 32"', "which is not u4"),
        (b'shape="37, 4, 64"', b'shape="37, -4, 64"', "no valid shape"),
        (b'offset="1"', b'offset="99999"', "cut off"),
        (b'version="11"', b'version="12"', "version '12'"),
        (b'from-layer="0"', b'from-layer="99"', "no later layer"),
        (b'from-layer="1"', b'from-layer="9"', "no later layer"),
        (b'to-port="1"', b'to-port="0"', "one edge to each of its inputs"),
        (b"<layers>", b"<layers>" + b"<awq>" * 40, "32 nested"),
        (b'<layer id="1"', b'<layer id="0"', "two layers"),
        (b' type="Parameter"', b"", "lacks 'type'"),
        (b"</net>", b"", "not a valid graph"),
        (b"<net ", b'<!DOCTYPE net [<!ENTITY a "b">]><net ', "DOCTYPE"),
        (b"<layers>", b"<layers>" + b"<a>" * 40, "32 nested"),
        (b"<?xml", b"version https://git-lfs", "Git LFS pointer"),
    ],
)
def test_a_damaged_graph_is_refused(old, new, message):
    graph, _ = one_layer()
    assert old in graph.xml()
    with pytest.raises(ModelError, match=message):
        read(graph.xml().replace(old, new), graph.constants)


@pytest.mark.parametrize("limit", ["MAX_XML_BYTES", "MAX_NODES", "MAX_ELEMENTS"])
def test_limits(monkeypatch, limit):
    graph, _ = one_layer()
    monkeypatch.setattr(limits, limit, 10)
    with pytest.raises(ModelError, match="over the limit"):
        read(graph.xml(), graph.constants)


def test_a_small_file_cannot_stand_for_a_large_model():
    graph = Graph()
    x, weight = graph.node("Parameter", "x"), graph.constant(np.eye(64))
    for layer in range(20):
        x = graph.node("MatMul", f"__module.layers.{layer}/aten::linear/MatMul", x, weight, transpose_b=True)
    with pytest.raises(ModelError, match="times the size"):
        read(graph.xml(), graph.constants)


def test_any_changed_byte_gives_tensors_or_a_model_error():
    graph, rng, refused = one_layer()[0], np.random.default_rng(0), 0
    for _ in range(400):
        xml = bytearray(graph.xml())
        xml[rng.integers(len(xml))] = rng.choice(list(b"0123456789,-x\xff"))
        try:
            for tensor in read(bytes(xml), graph.constants).values():
                rows_of(tensor).read()
        except ModelError:
            refused += 1
    assert 0 < refused < 400
