"""A model that has been found: the files whose content makes it what it is."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from relume.formats.checkpoint import Checkpoint, Kind
from relume.formats.files import CutOffError, ModelFile, parse_json_object
from relume.formats.gguf import read_gguf
from relume.formats.gguf_header import MAX_HEADER_BYTES, read_header
from relume.sources.hub_name import HubName
from relume.types.errors import ModelError

MAX_TEXT_BYTES = 1 << 27  # the largest published tokenizer.json is about a quarter of this

Files = dict[str, Path | bytes]

# The graphs of an exported vision-language model. One's place here is the number in its roles.
EXPORTED_PARTS = (
    *("language", "text_embeddings"),
    *("vision_embeddings", "vision_embeddings_merger", "vision_embeddings_pos"),
    "text_embeddings_per_layer",
)


class Origin(NamedTuple):
    """Where on the hub a model is from."""

    name: HubName
    first_file: str  # the path of its first weights in the repository


@dataclass(frozen=True, repr=False)
class Source:
    """`files` are keyed by role, which renaming a model does not change: "weights.0", "config.json" and so on."""

    name: str
    kind: Kind
    files: Files
    origin: Origin | None = None

    def __repr__(self) -> str:
        return f"Source({self.name!r}, {self.kind!r}, roles={list(self.files)})"

    @property
    def format(self) -> "ModelFormat":
        return FORMATS[self.kind]

    def read_bytes(self, role: str) -> bytes:
        return _checked(self.map(role)).content[:]

    def read_text(self, role: str) -> str:
        return read_text(self.map(role))

    def read_json(self, role: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if the model has no such file."""
        return read_json(self.map(role)) if role in self.files else {}

    def read_metadata(self) -> dict[str, Any]:
        """What `open().metadata` gives, whatever state the tensors are in."""
        return self.format.read_metadata(self)

    def open(self) -> Checkpoint:
        shards = self.map_weights()
        checkpoint = self.format.read_checkpoint(self, shards)
        checkpoint.mappings = [shard.content for shard in shards if isinstance(shard.content, mmap.mmap)]
        return checkpoint

    def map_weights(self) -> list[ModelFile]:
        return [self.map(role) for role in self.files if role.startswith("weights.")]

    def map(self, role: str) -> ModelFile:
        file = self.files[role]
        return ModelFile.map(file) if isinstance(file, Path) else ModelFile(self.name, file)


@dataclass(frozen=True)
class ModelFormat:
    """How one kind of model files is read, and how its models are published."""

    read_metadata: Callable[[Source], dict[str, Any]]
    read_checkpoint: Callable[[Source, list[ModelFile]], Checkpoint]  # from the mapped files of its weights
    holds_header: Callable[[ModelFile], bool]  # whether the start of such a file is enough to list its tensors
    separate_tower: bool  # a vision tower is a file of its own, whose types need not be the decoder's
    one_per_repository: bool  # and not several quantisations side by side


def _read_safetensors(source: Source, shards: list[ModelFile]) -> Checkpoint:
    from relume.formats.safetensors import read_safetensors  # a start from the model cache does without it

    return read_safetensors(shards, source.read_metadata())


def exported_parts(config: dict[str, Any]) -> tuple[str, ...]:
    """The graphs that the vision-language model with this config.json is exported as."""
    kind, text = str(config.get("model_type")), config.get("text_config")
    if kind == "mistral3":  # Relume does not run its tower
        return EXPORTED_PARTS[:2]
    if kind == "gemma4" and not (isinstance(text, dict) and text.get("hidden_size_per_layer_input") == 0):
        return (*EXPORTED_PARTS[:3], "text_embeddings_per_layer")
    return EXPORTED_PARTS[: 4 if kind.startswith("qwen2") else 5 if kind.startswith("qwen3") else 3]


def _read_export(source: Source, constants: list[ModelFile]) -> Checkpoint:
    """The XML that belongs to "weights.0" has the role "graph.0"."""
    from relume.formats.exported.checkpoint import read_export
    from relume.formats.exported.graph import read_graph
    from relume.formats.exported.parts import read_parts

    roles = {part: role for index, part in enumerate(EXPORTED_PARTS) if (role := f"graph.{index}") in source.files}
    graphs = {part: read_graph(source.map(roles[part]), each) for part, each in zip(roles, constants, strict=True)}
    if list(graphs) == ["language"]:
        return read_export(graphs["language"], source.read_metadata())
    return read_parts(graphs, source.read_metadata())


def _holds_gguf_header(start: ModelFile) -> bool:
    try:
        read_header(start)
    except CutOffError:
        return start.size >= MAX_HEADER_BYTES
    return True


def _holds_safetensors_header(start: ModelFile) -> bool:
    length = int.from_bytes(start.content[:8], "little")
    return start.size >= 8 + length or length > MAX_HEADER_BYTES  # the reader says what is wrong with the latter


# The layers above keep what they know of a format in tables with the same keys.
FORMATS: dict[Kind, ModelFormat] = {
    "gguf": ModelFormat(
        read_metadata=lambda source: read_header(source.map("weights.0")).metadata,
        read_checkpoint=lambda source, shards: read_gguf(shards),
        holds_header=_holds_gguf_header,
        separate_tower=True,
        one_per_repository=False,
    ),
    "safetensors": ModelFormat(
        read_metadata=lambda source: source.read_json("config.json"),
        read_checkpoint=_read_safetensors,
        holds_header=_holds_safetensors_header,
        separate_tower=False,
        one_per_repository=True,
    ),
    "openvino": ModelFormat(
        read_metadata=lambda source: source.read_json("config.json"),
        read_checkpoint=_read_export,
        holds_header=lambda start: True,  # the graph lists them, in a file of its own
        separate_tower=False,
        one_per_repository=True,
    ),
}


def _checked(file: ModelFile) -> ModelFile:
    file.refuse_failed_download()
    if len(file.content) > MAX_TEXT_BYTES:
        raise file.damaged(f"it is over the limit of {MAX_TEXT_BYTES >> 20} MiB")
    return file


def read_text(file: ModelFile) -> str:
    try:
        return str(_checked(file).content, "utf-8-sig")
    except UnicodeDecodeError:
        raise ModelError(f"{file.name} is not UTF-8 text; save it as UTF-8") from None


def read_json(file: ModelFile) -> dict[str, Any]:
    return parse_json_object(read_text(file), file.name)
