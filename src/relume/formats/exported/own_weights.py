"""Names the weights that a module uses itself, where others have a linear layer or a norm for each.

The module's path does not tell these apart, so their places in the graph do. `module` is None for a node that OpenVINO
has made: it stacks the experts that older versions of transformers keep apart, for one.
"""

import re

from relume.formats.exported.graph import Node

_LAYER = re.compile(r"__module\.([\w.]*layers\.\d+\.)")
_MAMBA = re.compile(r"__module\.([\w.]*\.(?:mamba|mixer))/")
_FARTHEST_NAME = 8  # nodes before a nameless product
_RECURRENT = (".linear_attn.", ".mamba.", ".mixer.")

LOG_RATES = "A_log"  # the graph has -exp of it


def name_stack(product: Node, module: str | None) -> str | None:
    """A product with all of a layer's experts at once."""
    module = _network_before(product) if module is None else module
    if not module or not module.endswith((".experts.", ".mlp.")):
        return None
    module = module.removesuffix("experts.") + "experts."
    if product.inputs[0].type in ("Multiply", "Power"):  # the latter is a squared ReLU
        return module + "down_proj"
    if module.endswith(".mixer.experts."):  # Nemotron-H's have no gate
        return module + "up_proj"
    users = {user.type for user in product.users} - {"ShapeOf"}
    if users in ({"Swish"}, {"Gelu"}):
        return module + "gate_proj"
    return module + ("up_proj" if users == {"Multiply"} else "gate_up_proj")


def name_vector(node: Node, module: str | None) -> str | None:
    """Of a node that takes a vector, or a convolution's taps."""
    before = {each.type: each for each in node.inputs}
    steps = before.get("SoftPlus") or before.get("Clamp") or before.get("Select")  # of a recurrent layer
    if module is None:
        mamba = _MAMBA.match(steps.name) if steps and node.type == "Multiply" else None
        return mamba and f"{mamba[1]}.{LOG_RATES}"
    convolution = "conv." if module.endswith(".conv.") else "conv1d." if module.endswith(_RECURRENT) else None
    match node.type:
        case "ScaledDotProductAttention":
            return module + "sinks"
        case "Add" if module.endswith(".experts.") and "MatMul" in before:
            return f"{name_stack(before['MatMul'], module)}_bias"
        case "Add" if module.endswith(".mixer.gate.") and "Sigmoid" in before:
            return module + "e_score_correction_bias"
        case "Add" if module.endswith(".feed_forward.") and "Sigmoid" in before:
            return module + "expert_bias"
        case "GroupConvolution" if convolution:
            return module + convolution + "weight"
        case "Add" if convolution and "GroupConvolution" in before:
            return module + convolution + "bias"
        case "Add" if module.endswith(_RECURRENT) and any(user.type == "SoftPlus" for user in node.users):
            return module + "dt_bias"
        case "Multiply" if module.endswith(_RECURRENT):
            return module + (LOG_RATES if steps else "D")
    return None


def _network_before(node: Node) -> str | None:
    for _ in range(_FARTHEST_NAME):
        if layer := _LAYER.match(node.name):
            return layer[1] + "mlp."
        if not node.inputs:
            break
        node = node.inputs[0]
    return None
