"""Finds and reads a LoRA adapter."""

import logging
import os
from hashlib import blake2b
from pathlib import Path
from posixpath import dirname, join
from typing import Any

from relume.formats.files import ModelFile
from relume.formats.gguf import read_gguf
from relume.formats.lora import read_gguf_adapter, read_peft
from relume.formats.safetensors import read_safetensors
from relume.sources import gguf_names
from relume.sources.folder import ADAPTER_FILES, Choice, Folder
from relume.sources.hub import resolve_hub_files
from relume.sources.hub_name import parse_hub_name
from relume.sources.resolve import not_found
from relume.sources.source import Source
from relume.types.adapters import AdapterWeights
from relume.types.errors import ModelError
from relume.types.settings import brief, require
from relume.types.tensor import as_array

log = logging.getLogger("relume")

_CONFIG, _WEIGHTS, _PICKLED = ADAPTER_FILES


class Adapter(AdapterWeights):
    """A LoRA adapter, read into memory. One serves any number of pipelines."""

    def __init__(self, path: Any = None, *, safetensor: Any = None) -> None:
        """From a PEFT folder, a safetensors or GGUF file, a hub name, or a Tensor of such a file's bytes."""
        require(path is None or safetensor is None, "give path or safetensor, not both")
        if (given := safetensor if path is None else path) is None:
            return
        source, is_file = _find(given)
        file, self.name = source.map("weights.0"), source.name
        try:
            self._read(file, source.read_json(_CONFIG) if _CONFIG in source.files else None)
        except ModelError as error:
            raise ModelError(f"The adapter {self.name} cannot be used: {error}") from None
        if is_file and self.gguf_architecture is None:
            self._drop_scales()
        digest = blake2b(repr(self.gguf_architecture).encode(), digest_size=32)
        for name, (down, up, scale) in sorted(self.modules.items()):
            for piece in (repr((name, down.shape, up.shape, scale)).encode(), down.data, up.data):
                digest.update(piece)
        self.digest = digest.digest()

    def _read(self, file: ModelFile, settings: dict[str, Any] | None) -> None:
        if file.content[:4] == b"GGUF":
            checkpoint = read_gguf([file])
            self.modules = read_gguf_adapter(checkpoint)
            self.gguf_architecture = str(checkpoint.metadata.get("general.architecture"))
        else:
            self.modules = read_peft(read_safetensors([file], {}), settings)

    def _drop_scales(self) -> None:
        """openvino_genai reads only the matrices of such a file, so its programs give the whole factor as alpha."""
        if scales := sorted({module.scale for module in self.modules.values()} - {1.0}):
            log.warning(
                "%s is given as a file, so its weight (alpha) is the whole factor on it, as in openvino_genai. "
                "It was trained with a factor of %s; give its folder to have that applied.",
                self.name,
                f"{scales[0]:g}" if len(scales) == 1 else f"{scales[0]:g} to {scales[-1]:g}",
            )
        self.modules = {name: module._replace(scale=1.0) for name, module in self.modules.items()}


def _find(given: Any) -> tuple[Source, bool]:
    """And whether the file itself was given."""
    if isinstance(given, bytes) and b"\0" in given:  # every file has a zero, and no path has
        return Source("in memory", "safetensors", {"weights.0": given}), True
    if not isinstance(given, str | bytes | os.PathLike):
        if (content := as_array(given)).dtype.name not in ("uint8", "int8"):
            raise ModelError(f"{brief(given)} is no adapter; give a path, a hub name or a Tensor of a file's bytes")
        return Source("in memory", "safetensors", {"weights.0": content.tobytes()}), True
    if not (text := os.fsdecode(given)) or "\0" in text:
        raise ModelError(f"{text!r:.60} does not name an adapter; give a path or a hub name")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    try:
        if not os.path.lexists(path) and (name := parse_hub_name(text)):
            source = resolve_hub_files(name, lambda folder: _choose(folder, name.tag))
            return source, (name.tag or "").endswith(".safetensors")
        if not (path.is_dir() or path.is_file()):
            raise not_found(path, text, "an adapter's file or folder, or its hub name")
        if path.is_dir():
            folder, tag = Folder.on_disk(path, text), None
        else:
            beside = [name for name in (path.name, _CONFIG) if path.with_name(name).is_file()]
            folder, tag = Folder(text, beside, path.with_name), path.name
        kind, names = _choose(folder, tag)
        return Source(text, kind, folder.fetch_all(names)), tag is not None
    except OSError as error:
        raise ModelError(f"cannot read {text}: {error.strerror}; check the path and its permissions") from error


def _choose(folder: Folder, tag: str | None) -> Choice:
    """`tag` is a file, a subfolder with its slash, or a word in a GGUF's name."""
    inner = tag if tag and tag.endswith("/") else ""
    file = tag if tag and not inner else inner + _WEIGHTS
    if file in folder.names and not file.lower().endswith(".gguf"):
        config = join(dirname(file), _CONFIG)
        if config not in folder.names and file != tag:
            raise ModelError(f"{folder.label} lacks {config}, which has the adapter's scale; download it too")
        return Choice("safetensors", ({_CONFIG: config} if config in folder.names else {}) | {"weights.0": file})
    if tag in folder.names:
        return Choice("gguf", {"weights.0": file})
    if inner + _PICKLED in folder.names:
        raise ModelError(
            f"{folder.label} has only a pickled adapter, which can run code when read; "
            "save it as safetensors with PEFT's save_pretrained()"
        )
    ggufs = [name for name in folder.names if name.lower().endswith(".gguf") and name.startswith(inner)]
    if not ggufs:
        raise ModelError(f"{folder.label} has no {file} and no GGUF file; give the folder of a LoRA adapter")
    if len(found := sorted(gguf_names.with_word(ggufs, tag) if tag and not inner else ggufs)) != 1:
        raise ModelError(f"{folder.label} has {gguf_names.listed(sorted(ggufs))}; name one of these files")
    return Choice("gguf", {"weights.0": found[0]})
