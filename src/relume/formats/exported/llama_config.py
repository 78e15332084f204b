"""The config.json of a Llama-like model, from its graph alone.

Many families have Llama's tensor names and differ by a factor or by their rope. So every step from the logits back to
the embeddings is matched, and one that differs is refused.
"""

import math
from typing import Any, NamedTuple

from relume.formats.exported.checkpoint import read_export
from relume.formats.exported.dataflow import Dataflow, origin, passed
from relume.formats.exported.graph import Graph, Node
from relume.formats.exported.positions import read_rope, read_window

_FIRST = "model.layers.0."
_HALF_PRECISION = 2**-8  # relative; an export in 16 bits rounds its scalars too


class _Attention(NamedTuple):
    head_size: int
    rope: dict[str, Any]
    window: int
    starts: list[float]  # of queries, keys and values in a fused matrix's result


def read_config(graph: Graph) -> dict[str, Any]:
    """All but the length of the context, which a graph does not have."""
    checkpoint, flow = read_export(graph, {}), Dataflow(graph)
    shapes = {name.removeprefix(_FIRST): tensor.shape for name, tensor in checkpoint.tensors.items()}
    fused, normed = "self_attn.qkv_proj.weight" in shapes, "self_attn.q_norm.weight" in shapes
    with_keys = "self_attn.qkv_proj.weight" if fused else "self_attn.k_proj.weight"
    matrices = "model.embed_tokens.weight", "self_attn.o_proj.weight", "mlp.down_proj.weight", with_keys
    if lacking := [name for name in matrices if len(shapes.get(name, ())) != 2]:
        raise flow.refusal(f"no matrix {lacking[0]!r}")
    (vocabulary, width), (_, queries), (_, inner), (outputs, _) = (shapes[name] for name in matrices)
    count = sum(name.endswith("self_attn.o_proj.weight") for name in shapes)
    layers = _read_layers(flow, count, fused, normed)
    head_size, rope, _, starts = layers[0]
    windows = {layer.window for layer in layers} - {0}
    alike = all(layer._replace(window=layers[0].window) == layers[0] for layer in layers)
    if not alike or len(flow.epsilons) > 1 or len(windows) > 1:
        raise flow.refusal("layers that differ in their norms, heads, ropes or windows")
    keys = (outputs - queries) // 2 if fused else outputs
    if fused and starts != [0, queries, queries + keys]:
        raise flow.refusal("queries, keys and values in an unknown order")
    rope = dict(rope)
    if (rope_width := rope.pop("width")) != head_size:
        rope["partial_rotary_factor"] = (rope_width + 0.5) / head_size  # its product is rounded down
    all_biased = "self_attn.o_proj.bias" in shapes
    signs = {"phi3": fused, "qwen3": normed, "qwen2": "self_attn.q_proj.bias" in shapes and not all_biased}
    return checkpoint.metadata | {
        "model_type": next(filter(signs.get, signs), "mistral" if windows else "llama"),
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": count,
        "num_attention_heads": queries // head_size,
        "num_key_value_heads": keys // head_size,
        "head_dim": head_size,
        "attention_bias": all_biased,
        "mlp_bias": "mlp.down_proj.bias" in shapes,
        "rms_norm_eps": min(flow.epsilons),
        "rope_parameters": rope,
        "use_sliding_window": bool(windows),
        "sliding_window": max(windows, default=0),
        "layer_types": ["sliding_attention" if layer.window else "full_attention" for layer in layers],
    }


def _read_layers(flow: Dataflow, count: int, fused: bool, normed: bool) -> list[_Attention]:
    results = [node for node in flow.graph.nodes if node.type == "Result" and node.inputs]
    if len(results) != 1:
        raise flow.refusal(f"{len(results)} outputs")
    x, layers = flow.norm(flow.linear(results[0].inputs[0], "lm_head"), "norm"), []
    for at in (f"layers.{index}." for index in reversed(range(count))):
        x, fed = map(origin, flow.inputs(x, "Add"))
        normalised = _feed_forward(flow, fed, at + "mlp.", fused)
        flow.check(flow.norm(normalised, at + "post_attention_layernorm") is x, normalised)
        x, mixed = map(origin, flow.inputs(x, "Add"))
        normalised, attention = _attention(flow, mixed, at + "self_attn.", fused, normed)
        flow.check(flow.norm(normalised, at + "input_layernorm") is x, normalised)
        layers.append(attention)
    flow.check(origin(flow.inputs(x, "Gather", 3)[1]).type == "Parameter", x)
    return layers[::-1]


def _feed_forward(flow: Dataflow, node: Node, at: str, fused: bool) -> Node:
    factors = flow.inputs(flow.linear(node, at + "down_proj"), "Multiply")
    up, activated = sorted(map(origin, factors), key=lambda each: each.type == "Swish")
    gate = origin(flow.inputs(activated, "Swish", 1)[0])
    if fused:
        flow.check(gate is up, up)
        return flow.linear(flow.inputs(gate, "VariadicSplit", 3)[0], at + "gate_up_proj")
    x = flow.linear(gate, at + "gate_proj")
    flow.check(flow.linear(up, at + "up_proj") is x, up)
    return x


def _attention(flow: Dataflow, node: Node, at: str, fused: bool, normed: bool) -> tuple[Node, _Attention]:
    product = flow.linear(node, at + "o_proj")
    flow.check(product.type == "ScaledDotProductAttention" and 3 <= len(product.inputs) <= 5, product)
    cached = (flow.inputs(each, "Concat")[1] for each in product.inputs[1:3])  # after the earlier tokens'
    (queries, rope), (keys, key_rope) = read_rope(flow, product.inputs[0]), read_rope(flow, next(cached))
    if normed:
        queries, keys = flow.norm(queries, at + "q_norm"), flow.norm(keys, at + "k_norm")
    values = next(cached)
    head_size = _head_size(flow, values)
    if fused:
        slices = [flow.slice(each) for each in (queries, keys, values)]
        inputs, starts = {flow.linear(each[0], at + "qkv_proj") for each in slices}, [each[1] for each in slices]
    else:
        projected = zip((queries, keys, values), "qkv", strict=True)
        inputs, starts = {flow.linear(each, f"{at}{name}_proj") for each, name in projected}, []
    flow.check(len(inputs) == 1 and rope == key_rope and rope["width"] <= head_size, product)
    if len(product.inputs) == 5:
        flow.check(math.isclose(flow.scalar(product.inputs[4]), head_size**-0.5, rel_tol=_HALF_PRECISION), product)
    flow.check(product.flag("causal") or len(product.inputs) > 3, product)
    window = 0 if product.flag("causal") else read_window(flow, product.inputs[3])
    return inputs.pop(), _Attention(head_size, rope, window, starts)


def _head_size(flow: Dataflow, values: Node) -> int:
    """The last dimension of the node that parts a row into heads."""
    shapes = [node.new_shape for node in passed(values) if node.type == "Reshape" and node.new_shape]
    size = shapes[0][-1].strip() if shapes else ""
    flow.check(size.isdecimal() and int(size), values)
    return int(size)
