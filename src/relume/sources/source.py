"""A model that has been found: the files whose content makes it what it is."""

import mmap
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


@dataclass(frozen=True, repr=False)
class Source:
    """`files` are keyed by role, which renaming a model does not change: "weights.0", "config.json" and so on."""

    name: str
    kind: Kind
    files: dict[str, Path | bytes]

    def __repr__(self) -> str:
        return f"Source({self.name!r}, {self.kind!r}, roles={list(self.files)})"

    def read_bytes(self, role: str) -> bytes:
        return _checked(self._map(role)).content[:]

    def read_text(self, role: str) -> str:
        return read_text(self._map(role))

    def read_json(self, role: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if the model has no such file."""
        return read_json(self._map(role)) if role in self.files else {}

    def read_metadata(self) -> dict[str, Any]:
        """What `open().metadata` gives, whatever state the tensors are in."""
        return read_header(self._map("weights.0")).metadata if self.kind == "gguf" else self.read_json("config.json")

    def open(self) -> Checkpoint:
        shards = [self._map(role) for role in self.files if role.startswith("weights.")]
        checkpoint = read_gguf(shards) if self.kind == "gguf" else read_safetensors(shards, self.read_metadata())
        checkpoint.mappings = [shard.content for shard in shards if isinstance(shard.content, mmap.mmap)]
        return checkpoint

    def _map(self, role: str) -> ModelFile:
        file = self.files[role]
        return ModelFile.map(file) if isinstance(file, Path) else ModelFile(self.name, file)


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
