"""A model that has been found: the files whose content makes it what it is."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from relume.formats.checkpoint import Checkpoint, Kind
from relume.formats.files import ModelFile, parse_json_object
from relume.formats.gguf import read_gguf
from relume.formats.gguf_header import read_header
from relume.formats.safetensors import read_safetensors
from relume.types.errors import ModelError

MAX_TEXT_BYTES = 1 << 27  # the largest published tokenizer.json is about a quarter of this

Files = dict[str, Path | bytes]


@dataclass(frozen=True, repr=False)
class Source:
    """`files` are keyed by role, which renaming a model does not change: "weights.0", "config.json" and so on."""

    name: str
    kind: Kind
    files: Files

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
        shards = [self.map(role) for role in self.files if role.startswith("weights.")]
        checkpoint = self.format.read_checkpoint(self, shards)
        checkpoint.mappings = [shard.content for shard in shards if isinstance(shard.content, mmap.mmap)]
        return checkpoint

    def map(self, role: str) -> ModelFile:
        file = self.files[role]
        return ModelFile.map(file) if isinstance(file, Path) else ModelFile(self.name, file)


@dataclass(frozen=True)
class ModelFormat:
    """How one kind of model files is read, and how its models are published."""

    read_metadata: Callable[[Source], dict[str, Any]]
    read_checkpoint: Callable[[Source, list[ModelFile]], Checkpoint]  # from the mapped files of its weights
    separate_tower: bool  # a vision tower is a file of its own, whose types need not be the decoder's
    one_per_repository: bool  # and not several quantisations side by side


# The layers above keep what they know of a format in tables with the same keys.
FORMATS: dict[Kind, ModelFormat] = {
    "gguf": ModelFormat(
        read_metadata=lambda source: read_header(source.map("weights.0")).metadata,
        read_checkpoint=lambda source, shards: read_gguf(shards),
        separate_tower=True,
        one_per_repository=False,
    ),
    "safetensors": ModelFormat(
        read_metadata=lambda source: source.read_json("config.json"),
        read_checkpoint=lambda source, shards: read_safetensors(shards, source.read_metadata()),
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
