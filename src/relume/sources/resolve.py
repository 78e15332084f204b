"""Turn whatever names a model into its files."""

import os
from pathlib import Path

from relume.sources.folder import Folder, choose_model, gguf_choice
from relume.sources.gguf_names import shard_names
from relume.sources.hub import Check, Fetching, resolve_hub
from relume.sources.hub_name import parse_hub_name
from relume.sources.source import Source
from relume.types.errors import ModelError

__all__ = ["Source", "resolve"]


def resolve(
    model: str | os.PathLike[str] | bytes | Source,
    progress: bool = False,
    *,
    weights: bool = True,
    check: Check | None = None,
    refresh: bool = False,
    download: bool = True,
) -> Source:
    """Find a GGUF file, a folder, a hub name (downloading it if need be) or a GGUF in memory.

    Without `weights` only the tokenizer is wanted, so no weights are downloaded or need be there.
    The other keywords are those of `Fetching`, and matter only for a hub name.
    """
    if isinstance(model, Source):
        return model
    if isinstance(model, bytes | bytearray | memoryview):
        return Source("the model in memory", "gguf", {"weights.0": bytes(model)})
    if not isinstance(model, str | os.PathLike) or not (text := os.fsdecode(model)) or "\0" in text:
        raise ModelError(f"{model!r:.60} does not name a model; give a path, a hub name or the bytes of a GGUF file")
    if text.lstrip().startswith(("<?xml", "<net ")):  # no message may show it, since it may be secret
        raise ModelError("only LLMPipeline and Tokenizer take a model's XML text, with its weights; give a path here")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    try:
        if not os.path.lexists(path) and (hub_name := parse_hub_name(text)):
            return resolve_hub(hub_name, weights, Fetching(progress, check, refresh, download))
        if path.is_dir():
            folder = Folder.on_disk(path, str(path))
            kind, names = choose_model(folder, weights=weights)
            return Source(path.resolve().name, kind, folder.fetch_all(names))
        if path.is_file():
            return _resolve_file(path)
        raise not_found(path, text, "a GGUF file, a model's folder or a hub name such as owner/name")
    except OSError as error:
        raise ModelError(f"cannot read {text}: {error.strerror}; check the path and its permissions") from error


def _resolve_file(path: Path) -> Source:
    # A link may stand for a shard whose siblings lie beside its target. The hub's cache links on to nameless blobs.
    links = [path]
    while links[-1].is_symlink():
        links.append(links[-1].parent / links[-1].readlink())
    shards = [link for link in links if len(shard_names(link.name)) > 1]
    if not shards:
        return Source(path.name, "gguf", {"weights.0": path})
    best = max(shards, key=lambda shard: len(_shards_beside(shard)))
    folder = Folder(f"the folder of {best}", _shards_beside(best), best.with_name)
    return Source(shard_names(path.name)[0], "gguf", folder.fetch_all(gguf_choice(folder, best.name).names))


def _shards_beside(shard: Path) -> set[str]:
    return {name for name in shard_names(shard.name) if shard.with_name(name).is_file()}


def not_found(path: Path, text: str, wanted: str) -> ModelError:
    if path.exists():
        return ModelError(f"{text} is not a regular file or a folder; save the model to a file first")
    if path.is_symlink():
        return ModelError(f"{text} is a link to {path.readlink()}, which does not exist; mend the link")
    if text.startswith(("http://", "https://")):
        return ModelError(
            f"{text} is a web address outside huggingface.co; download the model first or, for a mirror of the hub, "
            "set HF_ENDPOINT and give the name as owner/name"
        )
    from difflib import get_close_matches

    neighbours = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
    if close := get_close_matches(path.name, neighbours, n=1, cutoff=0.8):
        return ModelError(f"{text} does not exist; did you mean {path.with_name(close[0])}?")
    return ModelError(f"{text} does not exist; give {wanted}")
