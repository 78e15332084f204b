"""Exported models that a program holds in memory, as it does after decrypting them."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from relume.formats.files import ModelFile, quoted
from relume.sources.folder import Folder, settings_in
from relume.sources.source import EXPORTED_PARTS, Files, Source, exported_parts
from relume.types.errors import ModelError

if TYPE_CHECKING:
    from relume.formats.exported.graph import Graph

_MODEL = "the model in memory"


def is_in_memory(first: object, second: object) -> bool:
    """Whether two arguments are meant as an XML text and its weights. With the wrong key, the text is no XML."""
    is_xml = isinstance(first, str) and first[:256].lstrip("\ufeff \t\r\n").startswith(("<?xml", "<net "))
    return is_xml or isinstance(second, bytes | bytearray | memoryview) or hasattr(second, "shape")


def open_graph(name: str, xml: object, weights: object) -> "Graph":
    from relume.formats.exported.graph import read_graph

    return read_graph(*(ModelFile(name, content) for content in _contents(name, xml, weights)))


def text_model(xml: object, weights: object, context_length: int) -> Source:
    """It comes with no config.json, so one is made from the graph."""
    from relume.formats.exported.llama_config import read_config

    graph = open_graph(_MODEL, xml, weights)
    config = read_config(graph) | {"max_position_embeddings": context_length}
    files: Files = {"graph.0": bytes(graph.xml.content), "weights.0": bytes(graph.constants.content)}
    return Source(_MODEL, "openvino", files | {"config.json": json.dumps(config).encode()})


def vision_model(models: Mapping[str, Any], config_folder: object) -> tuple[Source, Source]:
    """The decoder and the tower. `models` has an XML text and its weights for each part."""
    if not isinstance(config_folder, str | os.PathLike) or not (Path(config_folder) / "config.json").is_file():
        raise ModelError(f"config_dir_path must be the folder of the model's config.json, not {quoted(config_folder)}")
    folder = Folder.on_disk(Path(config_folder), str(config_folder))
    settings = folder.fetch_all(settings_in(folder))
    decoder, tower = Source(_MODEL, "openvino", dict(settings)), Source(_MODEL, "openvino", dict(settings))
    for part in exported_parts(decoder.read_metadata()):
        if not isinstance(pair := models.get(part), tuple | list) or len(pair) != 2:
            raise ModelError(f"the map of models needs {part!r}: the XML and weights of openvino_{part}_model")
        index = EXPORTED_PARTS.index(part)
        files = (tower if part.startswith("vision") else decoder).files
        files[f"graph.{index}"], files[f"weights.{index}"] = _contents(f"the model {part!r}", *pair)
    if tower.files.keys() == settings.keys():
        raise ModelError("Relume does not run this family's vision tower; give its folder to LLMPipeline, for text")
    return decoder, tower


def _contents(name: str, xml: object, weights: object) -> tuple[bytes, bytes]:
    """No message shows either: they may be secret."""
    if not isinstance(xml, str | bytes):
        raise ModelError(f"{name} needs the text of its XML, not a {type(xml).__name__}")
    data = weights if isinstance(weights, np.ndarray) else getattr(weights, "data", weights)
    if not isinstance(data, np.ndarray | bytes | bytearray | memoryview) or getattr(data, "itemsize", 1) != 1:
        raise ModelError(f"{name} needs the content of its .bin after its XML, as a Tensor or array of uint8, or bytes")
    content = data.tobytes() if isinstance(data, np.ndarray) else bytes(data)
    return xml.encode(errors="surrogatepass") if isinstance(xml, str) else xml, content
