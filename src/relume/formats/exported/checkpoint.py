"""An exported text model, as the tensors of the model that it was made from."""

from dataclasses import replace
from typing import Any

from relume.formats.checkpoint import Checkpoint
from relume.formats.exported import gemma4
from relume.formats.exported.graph import Graph
from relume.formats.exported.modules import is_same, read_tensors
from relume.formats.quantized import without_quantization
from relume.formats.tensors import StoredTensor

_OUTPUT = "lm_head.weight"


def read_export(graph: Graph, config: dict[str, Any]) -> Checkpoint:
    tensors = _unwrapped(gemma4.read_decoder(graph) if gemma4.is_gemma4(config) else read_tensors(graph))
    output = tensors.get(_OUTPUT)
    if output and any(is_same(output, each) for each in tensors.values() if each is not output):
        del tensors[_OUTPUT]
        config = config | {"tie_word_embeddings": True}
    return Checkpoint("openvino", without_quantization(config), tensors, rescaled=graph.has_awq)


def _unwrapped(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Some versions of the exporter put the model inside another module."""
    prefix = next((name.removesuffix(_OUTPUT) for name in tensors if name.endswith("." + _OUTPUT)), "")
    if not all(name.startswith(prefix) for name in tensors):
        return tensors
    return {name[len(prefix) :]: replace(each, name=name[len(prefix) :]) for name, each in tensors.items()}
