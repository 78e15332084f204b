"""Finds the draft head that is published beside a GGUF, as a file of its own."""

from contextlib import suppress
from pathlib import Path

from relume.sources.gguf_names import first_shards, head_for
from relume.sources.hub import Fetching, find_downloaded_head, resolve_hub_head
from relume.sources.resolve import Source, resolve
from relume.types.errors import ModelError


def find_head_beside(model: Source, fetching: Fetching, may_download: bool) -> Source | None:
    """Without `may_download`, only a file that is already on this machine counts, and is refreshed with its model."""
    file = model.files["weights.0"]
    if model.kind != "gguf" or not isinstance(file, Path):
        return None
    if model.origin:
        downloaded = find_downloaded_head(model.origin)
        asks_hub = fetching.refresh if downloaded else may_download
        return resolve_hub_head(model.origin, fetching) if asks_hub else downloaded
    folder = file.parent
    paths = [*folder.glob("*"), *folder.glob("[mM][tT][pP]/*")]
    names = first_shards(path.relative_to(folder).as_posix() for path in paths)
    return resolve(folder / name) if (name := head_for(file.name, names, names)) else None


def preview_head_beside(model: Source) -> Source | None:
    """It downloads no weights, and asks the hub only about a model that is itself not downloaded."""
    from relume.sources.preview import Preview

    if not isinstance(model, Preview):
        return find_head_beside(model, Fetching(), may_download=False)
    if model.kind == "gguf" and model.origin:
        with suppress(ModelError):  # most repositories have none
            return resolve_hub_head(model.origin, Fetching(download=False))
    return None
