"""The models that are already on this machine: downloaded from the hub, or loaded into the model cache."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from relume.loading.encoder_plan import find_family
from relume.loading.store.cache import ModelCache
from relume.loading.tasks import architecture_of, retrieval_task
from relume.models.families import CONFIG_CHECKS, GGUF_FAMILIES
from relume.sources.hub import downloaded_names, find_downloaded
from relume.sources.hub_cache import cached_repositories
from relume.sources.hub_name import parse_hub_name
from relume.sources.resolve import Source, resolve
from relume.types.errors import ModelError


class LocalModel(NamedTuple):
    name: str  # as a command takes it
    architecture: str
    size: int  # of its weights' files


class Inventory(NamedTuple):
    models: list[LocalModel]
    unusable: int  # how many others were seen


def take_inventory(cache_dir: Path) -> Inventory:
    models: dict[tuple[Path | bytes, ...], LocalModel] = {}
    unusable = 0
    for source in (*_downloaded(), *_converted(ModelCache(cache_dir))):
        if source and (model := _describe(source)):
            files = tuple(file.resolve() if isinstance(file, Path) else file for file in source.files.values())
            models.setdefault(files, model)  # several names may mean the same files
        else:
            unusable += 1
    return Inventory(list(models.values()), unusable)


def _downloaded() -> Iterator[Source | None]:
    for repository in cached_repositories():
        yield from _or_none(map(find_downloaded, downloaded_names(repository)))


def _converted(cache: ModelCache) -> Iterator[Source | None]:
    """An entry serves only while the files that it was made from are there."""
    manifests = [manifest for entry in cache.entries() if (manifest := entry.manifest())]
    names = {each["model"] for each in manifests if each["settings"]["part"] in ("decoder", "encoder")}
    # An entry has only its model's name. The index knows where files of that name, or in such a folder, were read.
    places = defaultdict(set)
    for file in cache.hashed_files():
        places[file.name].add(file)
        places[file.parent.resolve().name].add(file.parent)
    for name in sorted(names):
        if not parse_hub_name(name):  # those are listed with the hub's cache, if they are still there
            yield from _or_none(map(_on_disk, sorted(places[name])))


def _or_none(sources: Iterable[Source | None]) -> Sequence[Source | None]:
    """Those that were found, or else one None, which is counted as unusable."""
    found: list[Source | None] = [source for source in sources if source]
    return found or [None]


def _on_disk(path: Path) -> Source | None:
    with suppress(OSError, ModelError):
        return resolve(path) if path.exists() else None
    return None


def _name(source: Source) -> str:
    """What finds the model from any folder."""
    if source.origin:
        return source.name
    config = source.files.get("config.json")
    return str(config.parent if isinstance(config, Path) else source.files["weights.0"])


def _describe(source: Source) -> LocalModel | None:
    with suppress(ModelError):
        metadata = source.read_metadata()
        if task := retrieval_task(source, metadata):
            find_family(source, metadata, task)
            architecture = f"{architecture_of(source, metadata)} {'embedder' if task == 'embed' else 'reranker'}"
        elif check := CONFIG_CHECKS.get(source.kind):
            check(metadata)
            architecture = metadata["model_type"]
        elif (architecture := str(metadata.get("general.architecture"))) not in GGUF_FAMILIES:
            return None
        return LocalModel(_name(source), architecture, sum(file.size for file in source.map_weights()))
    return None
