"""Tiny models in OpenVINO's format, written without OpenVINO, with the nodes and names that optimum-intel gives.

    export = export_llama(tiny_model(), Compression(4, group=64))
    export.save(folder)
    export.original      # the model with the weights that the export stands for, to give to transformers

The graphs are whole, though without a cache, so that `peer` tests run them on OpenVINO.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from tests.support.tiny_models import TinyModel, head_size
from tests.support.tiny_tokenizer import write_hf_tokenizer

_DTYPES = {"f32": "f4", "f16": "f2", "i64": "i8", "i32": "i4", "u8": "u1", "i8": "i1"}


class Compression(NamedTuple):
    bits: int = 4
    group: int | None = None  # None is a whole row
    symmetric: bool = False


INT8 = Compression(8)


class Graph:
    """Each method adds nodes, and gives the id of the last."""

    def __init__(self):
        self.root = ElementTree.Element("net", name="Model0", version="11")
        self.layers, self.edges = (ElementTree.SubElement(self.root, tag) for tag in ("layers", "edges"))
        self.constants = bytearray(b"\0")  # real offsets are not aligned either
        self._offsets = {}

    def node(self, kind, name, *inputs, shape=(), opset=1, **settings):
        own = str(len(self.layers))
        layer = ElementTree.SubElement(self.layers, "layer", id=own, name=name or f"{kind}_{own}", type=kind)
        layer.set("version", f"opset{opset}")
        ElementTree.SubElement(layer, "data", {key: str(value).lower() for key, value in settings.items()})
        if kind in ("Const", "Parameter"):
            layer[0].set("shape", ", ".join(map(str, shape)))
        ports = ElementTree.SubElement(layer, "input")
        for port, source in enumerate(inputs):
            ElementTree.SubElement(ports, "port", id=str(port))
            ends = {"from-layer": source, "from-port": "9", "to-layer": own, "to-port": str(port)}
            ElementTree.SubElement(self.edges, "edge", ends)
        if kind != "Result":
            port = ElementTree.SubElement(ElementTree.SubElement(layer, "output"), "port", id="9", precision="FP32")
            port.attrib |= {"names": name} if kind == "Parameter" else {}
            for size in shape:
                ElementTree.SubElement(port, "dim").text = str(size)
        return own

    def constant(self, values, element="f32", name=None):
        values = np.asarray(values)
        if element in ("u4", "i4"):
            nibbles = np.pad(values.ravel().astype(np.int8).view(np.uint8) & 15, (0, values.size % 2))
            data = (nibbles[0::2] | nibbles[1::2] << 4).tobytes()
        elif element == "bf16":
            data = (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).tobytes()
        else:
            data = values.astype(_DTYPES[element]).tobytes()
        if data not in self._offsets:  # equal constants share their bytes
            self._offsets[data] = len(self.constants)
            self.constants += data
        place = {"offset": self._offsets[data], "size": len(data)}
        return self.node("Const", name, shape=values.shape, element_type=element, **place)

    def convert(self, x, to="f32"):
        return self.node("Convert", None, x, destination_type=to)

    def reshape(self, x, *shape):
        return self.node("Reshape", None, x, self.constant(shape, "i64"), shape=shape, special_zero=False)

    def weight(self, name, values, stored_as="f32"):
        """`stored_as` is a float type or a `Compression`. Also gives the values that the nodes stand for."""
        if isinstance(stored_as, str):
            node = self.constant(values, stored_as, name)
            if stored_as == "bf16":
                return self.convert(node), (values.view(np.uint32) >> 16 << 16).view(np.float32)
            return self.convert(node), values.astype(_DTYPES[stored_as]).astype(np.float32)
        bits, group, symmetric = stored_as
        groups = values.reshape(*values.shape[:-1], -1, group) if group else values
        low, high = np.minimum(groups.min(-1, keepdims=True), 0), np.maximum(groups.max(-1, keepdims=True), 0)
        if symmetric:
            half = 2 ** (bits - 1)
            scales = (np.where(-low > high, low, high) / -half).astype(np.float16)
            codes, zeros = np.clip(np.rint(groups / scales), -half, half - 1), 0
            node = self.convert(self.constant(codes, f"i{bits}", name), "f16")
        else:
            scales = ((high - low) / (2**bits - 1)).astype(np.float16)
            zeros = np.clip(np.rint(-low / scales), 0, 2**bits - 1)
            codes = np.clip(np.rint(groups / scales) + zeros, 0, 2**bits - 1)
            parts = [self.constant(codes, f"u{bits}", name), self.constant(zeros, f"u{bits}", name + "/zero_point")]
            node = self.node("Subtract", name + "/zero_point/subtract", *(self.convert(each, "f16") for each in parts))
        node = self.node("Multiply", name + "/fq_weights_1", node, self.constant(scales, "f16", name + "/scale"))
        meant = ((codes - zeros) * scales).astype(np.float32).reshape(values.shape)
        return self.convert(self.reshape(node, *values.shape) if group else node), meant

    def xml(self):
        return b'<?xml version="1.0"?>\n' + ElementTree.tostring(self.root)

    def save(self, folder, stem="openvino_model"):
        Path(folder, stem + ".xml").write_bytes(self.xml())
        Path(folder, stem + ".bin").write_bytes(self.constants)


@dataclass
class Export:
    """Builds a graph from `original`'s modules, whose tensors it replaces with what is left of them."""

    original: TinyModel
    stored_as: object  # as `Graph.weight` takes it, or a function from a module's path to that
    graph: Graph = field(default_factory=Graph)
    wrapper: str = ""  # the path of a module around the model

    def save(self, folder):
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.graph.save(folder)
        (folder / "config.json").write_text(json.dumps(self.original.config), encoding="utf-8")
        write_hf_tokenizer(folder)
        return folder

    def op(self, module, op, kind, *inputs, **settings):
        return self.graph.node(kind, f"__module.{self.wrapper}{module}/aten::{op}/{kind}", *inputs, **settings)

    def matrix(self, module):
        stored_as = self.stored_as(module) if callable(self.stored_as) else self.stored_as
        name, tensors = module + ".weight", self.original.tensors
        node, tensors[name] = self.graph.weight("self." + name, tensors[name], stored_as)
        return node

    def vector(self, name, offset=0):
        return self.graph.constant(self.original.tensors[name][None, None] + offset)

    def embed(self, module, table, ids):
        return self.op(module, "embedding", "Gather", table, ids, self.graph.constant(0, "i64"), opset=8)

    def linear(self, module, x, matrix=None):
        x = self.op(module, "linear", "MatMul", x, matrix or self.matrix(module), transpose_a=False, transpose_b=True)
        has_bias = np.any(self.original.tensors.get(module + ".bias", 0))  # the exporter drops a bias of zeros
        return self.op(module, "linear", "Add", x, self.vector(module + ".bias")) if has_bias else x

    def rms_norm(self, module, x):
        constant = self.graph.constant
        squares = self.op(module, "pow", "Power", x, constant(2))
        mean = self.op(module, "mean", "ReduceMean", squares, constant([-1], "i64"), keep_dims=True)
        mean = self.op(module, "add", "Add", mean, constant(self.original.config["rms_norm_eps"]))
        x = self.op(module, "rsqrt", "Divide", x, self.op(module, "rsqrt", "Sqrt", mean))
        return self.op(module, "mul", "Multiply", self.vector(module + ".weight"), x)


def export_llama(model, stored_as="f32", awq=False, wrapper=""):
    """Also Qwen2, and Qwen3 with or without experts, of which a token must use all.

    With `awq`, each feed-forward has scales after its activation.
    """
    export = Export(TinyModel(model.config, dict(model.tensors)), stored_as, wrapper=wrapper)
    graph, config = export.graph, model.config
    ids, positions = (
        graph.node("Parameter", name, shape=(1, -1), element_type="i64") for name in ("input_ids", "position_ids")
    )
    table = export.matrix("model.embed_tokens")
    x, turns = export.embed("model.embed_tokens", table, ids), _rope_tables(export, positions)
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        mixed = _attention(export, at + ".self_attn", export.rms_norm(at + ".input_layernorm", x), turns)
        x = export.op(at, "add", "Add", x, mixed)
        feed = _experts if "num_experts" in config else _feed_forward
        fed = feed(export, at + ".mlp", export.rms_norm(at + ".post_attention_layernorm", x), awq)
        x = export.op(at, "add", "Add", x, fed)
    x = export.linear("lm_head", export.rms_norm("model.norm", x), table if config["tie_word_embeddings"] else None)
    graph.node("Result", None, x)
    notes = graph.root
    for tag in ("rt_info", "nncf", "weight_compression"):
        notes = ElementTree.SubElement(notes, tag)
    ElementTree.SubElement(notes, "awq", value=str(awq))
    return export


def _rope_tables(export, positions):
    graph, config, at = export.graph, export.original.config, "model.rotary_emb"
    frequencies = config["rope_theta"] ** -np.linspace(0, 1, head_size(config) // 2, endpoint=False)
    frequencies = graph.constant(np.tile(frequencies, 2)[:, None])
    angles = export.op(at, "matmul", "MatMul", frequencies, graph.convert(positions))
    angles = graph.node("Transpose", None, angles, graph.constant([1, 0], "i64"))
    return export.op(at, "cos", "Cos", angles), export.op(at, "sin", "Sin", angles)


def _attention(export, at, x, turns):
    graph, config = export.graph, export.original.config
    size, heads = head_size(config), config["num_attention_heads"]

    def swap(x):
        return graph.node("Transpose", None, x, graph.constant([0, 2, 1, 3], "i64"))

    def gather(x, indices, axis):
        return graph.node("Gather", None, x, graph.constant(indices, "i64"), graph.constant(axis, "i64"), opset=8)

    def heads_of(name, count):
        each = graph.reshape(export.linear(f"{at}.{name}_proj", x), 1, -1, count, size)
        if f"{at}.{name}_norm.weight" in export.original.tensors:
            each = export.rms_norm(f"{at}.{name}_norm", each)
        each = gather(swap(each), np.arange(heads) * count // heads, 1)
        if name == "v":
            return each
        first, second = (gather(each, half, 3) for half in np.arange(size).reshape(2, -1))
        turned = graph.node("Concat", None, graph.node("Negative", None, second), first, axis=3)
        products = [export.op(at, "mul", "Multiply", *pair) for pair in zip((each, turned), turns, strict=True)]
        return export.op(at, "add", "Add", *products)

    q, k, v = heads_of("q", heads), *(heads_of(name, config["num_key_value_heads"]) for name in "kv")
    mixed = export.op(at, "scaled_dot_product_attention", "ScaledDotProductAttention", q, k, v, causal=True, opset=13)
    return export.linear(at + ".o_proj", graph.reshape(swap(mixed), 1, -1, heads * size))


def _feed_forward(export, at, x, awq):
    graph, tensors, down = export.graph, export.original.tensors, at + ".down_proj.weight"
    gate = export.op(at + ".act_fn", "silu", "Swish", export.linear(at + ".gate_proj", x), opset=4)
    factors = np.random.default_rng(0).uniform(0.3, 3, tensors[down].shape[1]).astype(np.float32) if awq else 1
    if awq:
        name = f"__module.{at}.act_fn/aten::silu/Swish/awq_mul"
        gate = graph.node("Multiply", name, gate, graph.constant(factors[None, None]))
    tensors[down] = tensors[down] / factors
    x = export.linear(at + ".down_proj", export.op(at, "mul", "Multiply", gate, export.linear(at + ".up_proj", x)))
    tensors[down] = tensors[down] * factors
    return x


def _experts(export, at, x, awq):
    """Stacked, in nodes that have no module's name."""
    graph, tensors, count = export.graph, export.original.tensors, export.original.config["num_experts"]

    def product(x, role):
        names = [f"{at}.experts.{expert}.{role}_proj.weight" for expert in range(count)]
        stack, values = graph.weight("FusedMOEWeights", np.stack([tensors[name] for name in names]), export.stored_as)
        tensors.update(zip(names, values, strict=True))
        return graph.node("MatMul", None, x, stack, transpose_a=False, transpose_b=True)

    shares = graph.node("Softmax", None, export.linear(at + ".gate", x), axis=2)
    x = graph.node("Tile", None, x, graph.constant([count, 1, 1], "i64"))
    gate = graph.node("Swish", None, product(x, "gate"), opset=4)
    if awq:
        gate = graph.node("Multiply", "Swish/awq_mul", gate, graph.constant(np.arange(1, count + 1)[:, None, None]))
    x = product(graph.node("Multiply", None, gate, product(x, "up")), "down")
    x = graph.node("Multiply", None, x, graph.node("Transpose", None, shares, graph.constant([2, 1, 0], "i64")))
    return graph.node("ReduceSum", None, x, graph.constant([0], "i64"), keep_dims=True)


def export_bert(model, stored_as="f32"):
    """An embedder or, if it has a classifier, a reranker."""
    export = Export(TinyModel(model.config, dict(model.tensors)), stored_as)
    graph, config, classifies = export.graph, model.config, "classifier.weight" in model.tensors
    root, width, heads = "bert." * classifies, config["hidden_size"], config["num_attention_heads"]

    def normed(module, first, second):
        x, axes = export.op(module, "add", "Add", first, second), graph.constant([-1], "i64")
        settings = {"eps": config["layer_norm_eps"], "normalize_variance": True, "eps_mode": "INSIDE_SQRT"}
        x = export.op(module, "layer_norm", "MVN", x, axes, opset=6, **settings)
        x = export.op(module, "layer_norm", "Multiply", x, export.vector(module + ".weight"))
        return export.op(module, "layer_norm", "Add", x, export.vector(module + ".bias"))

    def swap(x):
        return graph.node("Transpose", None, x, graph.constant([0, 2, 1, 3], "i64"))

    def looked_up(table, ids):
        module, ids = f"{root}embeddings.{table}", graph.node("Parameter", ids, shape=(1, -1), element_type="i64")
        return export.embed(module + "_embeddings", export.matrix(module + "_embeddings"), ids)

    x = graph.node("Add", None, looked_up("word", "input_ids"), looked_up("token_type", "token_type_ids"))
    x = normed(root + "embeddings.LayerNorm", x, looked_up("position", "position_ids"))
    for at in (f"{root}encoder.layer.{layer}." for layer in range(config["num_hidden_layers"])):
        parts = [export.linear(f"{at}attention.self.{role}", x) for role in ("query", "key", "value")]
        parts = [swap(graph.reshape(each, 1, -1, heads, width // heads)) for each in parts]
        mixed = swap(graph.node("ScaledDotProductAttention", None, *parts, causal=False, opset=13))
        mixed = export.linear(at + "attention.output.dense", graph.reshape(mixed, 1, -1, width))
        x = normed(at + "attention.output.LayerNorm", x, mixed)
        inner = graph.node("Gelu", None, export.linear(at + "intermediate.dense", x), approximation_mode="ERF", opset=7)
        x = normed(at + "output.LayerNorm", x, export.linear(at + "output.dense", inner))
    if classifies:
        first = graph.node("Gather", None, x, graph.constant(0, "i64"), graph.constant(1, "i64"), opset=8)
        x = export.linear("classifier", graph.node("Tanh", None, export.linear("bert.pooler.dense", first)))
    graph.node("Result", None, x)
    return export
