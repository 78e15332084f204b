"""Models on the Hugging Face hub: from its cache if that is sure to hold what a name means, and else by download."""

import logging
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from posixpath import basename
from typing import TYPE_CHECKING

from relume.formats.files import quoted
from relume.sources import gguf_names
from relume.sources.folder import (
    ADAPTER_FILES,
    Choice,
    Folder,
    choose_head,
    choose_model,
    choose_tower,
    default_gguf,
    has_tokenizer,
)
from relume.sources.hub_cache import CachedRepository, Snapshot
from relume.sources.hub_errors import UnreachableError
from relume.sources.hub_name import MAIN, HubName
from relume.sources.source import FORMATS, Origin, Source
from relume.types.errors import ModelError

if TYPE_CHECKING:
    from relume.sources.preview import Preview

log = logging.getLogger("relume")

Check = Callable[["Preview"], object]


@dataclass(frozen=True)
class Fetching:
    progress: bool = False
    check: Check | None = None  # may refuse a model before its weights are downloaded
    refresh: bool = False  # ask the hub what the name means now, whatever is cached
    download: bool = True  # without it, a model whose weights are not here is given as a `Preview`


def resolve_hub(name: HubName, weights: bool, fetching: Fetching) -> Source:
    if not weights:  # a GGUF's tokenizer is in its header
        fetching = replace(fetching, check=lambda preview: preview.map("weights.0"), download=False)
    return _resolve(_Wanted.model(name, weights), fetching)


def _may_lack_modules(source: Source) -> bool:
    """transformers downloads an embedder without the files that say how to pool."""
    if "modules.json" in source.files:
        return False
    with suppress(ModelError):
        return bool(
            re.search(r"(?<!LMHead)Model'|MaskedLM'", str(source.read_json("config.json").get("architectures")))
        )
    return False


def resolve_hub_files(name: HubName, choose: Callable[[Folder], Choice]) -> Source:
    """Files that are no model, such as an adapter's."""
    return _resolve(_Wanted(name, choose), Fetching())


def resolve_hub_tower(model: Origin, fetching: Fetching) -> Source:
    """The mmproj file that is published with a GGUF."""
    name = replace(model.name, tag="mmproj")
    return _resolve(_Wanted(name, lambda folder: choose_tower(folder, model.first_file)), fetching)


def resolve_hub_head(model: Origin, fetching: Fetching) -> Source:
    """The file with a draft head that is published with a GGUF."""
    return _resolve(_Wanted.head(model), fetching)


def find_downloaded_head(model: Origin) -> Source | None:
    return _Wanted.head(model).find_cached(surely=False)


def find_downloaded(name: HubName) -> Source | None:
    """What a name means when the hub cannot be asked."""
    return _Wanted.model(name, weights=True).find_cached(surely=False)


def downloaded_names(repository: str) -> list[HubName]:
    """The names under which the cache may hold a model, the plainest first. `find_downloaded` tells which do."""
    names = []
    for snapshot in CachedRepository(repository).snapshots(MAIN):
        ggufs = gguf_names.first_shards(snapshot.listing or snapshot.held)
        tags: list[str | None] = [
            file.removesuffix("config.json") or None
            for file in sorted(snapshot.held)
            if basename(file) == "config.json"
        ]
        tags += gguf_names.first_shards(snapshot.held, ".safetensors")  # the only name, beside an adapter
        held = [file for file in gguf_names.models_among(ggufs) if file in snapshot.held]
        tags += [gguf_names.shortest_tag(file, ggufs) for file in held]
        revisions = {MAIN} if snapshot.is_of_unknown_revision else snapshot.revisions or {snapshot.commit}
        for revision in revisions:
            with suppress(ModelError):  # a stray file among the refs
                names += [HubName(repository, tag, revision) for tag in tags]
    return sorted(set(names), key=lambda name: (name.revision != MAIN, str(name)))


@dataclass(frozen=True)
class _Wanted:
    name: HubName
    choose: Callable[[Folder], Choice]

    @classmethod
    def model(cls, name: HubName, weights: bool) -> "_Wanted":
        return cls(name, lambda folder: choose_model(folder, name.tag or default_gguf(folder, weights), weights))

    @classmethod
    def head(cls, model: Origin) -> "_Wanted":
        return cls(replace(model.name, tag="mtp"), lambda folder: choose_head(folder, model.first_file))

    def source(self, folder: Folder, choice: Choice) -> Source:
        origin = Origin(self.name, choice.names.get("weights.0", ""))
        return Source(str(self.name), choice.kind, folder.fetch_all(choice.names), origin)

    def find_cached(self, surely: bool) -> Source | None:
        """All files are of one snapshot. Unless `surely`, it may be one of which nobody noted the revision."""
        revision = self.name.revision
        every = CachedRepository(self.name.repository).snapshots(revision)
        snapshots = [each for each in every if each.answers_to(revision)]
        if not surely and revision == MAIN:
            snapshots += [each for each in every if each.is_of_unknown_revision]
        # With all GGUFs in view, a snapshot that holds only a drafter or a variant does not pass it off as the model.
        ggufs = {file for each in snapshots for file in each.held if file.lower().endswith(".gguf")}
        found = self._first((each, each.listing or each.held | ggufs) for each in snapshots)
        if found and (not surely or found[0].listing or self._is_beyond_doubt(found[1])):
            return found[1]
        if surely or self.name.tag:
            return None
        # The only one that was downloaded. An adapter never is, but must not be passed over.
        adapters = {file for each in snapshots for file in each.listing or () if file in ADAPTER_FILES}
        found = self._first((each, each.held | ggufs | adapters) for each in snapshots)
        return found[1] if found else None

    def _first(self, views: Iterable[tuple[Snapshot, Collection[str]]]) -> tuple[Snapshot, Source] | None:
        for snapshot, names in views:
            folder = Folder(self.name.label, names, snapshot.file, snapshot.held)
            with suppress(OSError, ModelError):  # incomplete: the download mends it or says why not
                return snapshot, self.source(folder, self.choose(folder))
        return None

    def _is_beyond_doubt(self, source: Source) -> bool:
        """Whether no other file of the repository, of which only a part is known, could suit the name better."""
        if FORMATS[source.kind].one_per_repository:
            return has_tokenizer(source.files) and not _may_lack_modules(source)
        tag, file = self.name.tag, source.origin.first_file if source.origin else ""
        if not tag or tag.endswith("/"):
            return False
        if tag.lower().endswith(".gguf") or gguf_names.quantization(tag) != tag:
            return True
        return gguf_names.is_plainly(file, tag) and gguf_names.stem(file).endswith(tag.lower())


def _resolve(wanted: _Wanted, fetching: Fetching) -> Source:
    if not fetching.refresh and (cached := wanted.find_cached(surely=True)):
        return cached
    from relume.sources.hub_client import is_offline

    try:
        return _download(wanted, fetching)
    except UnreachableError as error:
        if fetching.refresh:
            raise UnreachableError(f"{wanted.name} cannot be refreshed: {error}") from error
        if not (cached := wanted.find_cached(surely=False)):
            raise UnreachableError(
                f"{wanted.name} is not a file or folder here and is not fully downloaded, and {error}"
            ) from error
        if not is_offline():
            log.warning("Using the copy of %s that is on this machine, as %s.", wanted.name, error)
        return cached


def _download(wanted: _Wanted, fetching: Fetching) -> Source:
    from relume.sources.hub_client import HubCommit
    from relume.sources.preview import NoRangesError, Preview

    name, cache = wanted.name, CachedRepository(wanted.name.repository)
    commit = HubCommit(name, fetching.progress)
    folder = Folder(name.label, commit.files, commit.download, cache.held_at(commit.hash))
    choice = wanted.choose(folder)
    weights = {role: file for role, file in choice.names.items() if role.startswith("weights.")}
    if not fetching.refresh and (earlier := _earlier_snapshot(cache, name, choice)):
        cache.lend_listing(earlier, commit.files)
        return wanted.source(replace(folder, fetch=earlier.file), choice)
    if not name.tag and (file := default_gguf(folder, weights=True)) in weights.values():
        log.warning("%s has several GGUFs, so %s is taken; add :TAG for another.", name, quoted(file))
    if (fetching.check or not fetching.download) and not set(weights.values()).issubset(folder.held):
        settings = folder.fetch_all({role: file for role, file in choice.names.items() if role not in weights})
        origin = Origin(name, weights["weights.0"])
        preview = Preview(str(name), choice.kind, settings, origin, weights=weights, read=commit.read)
        try:
            if fetching.check:
                fetching.check(preview)
            if not fetching.download:
                return preview
        except NoRangesError:
            log.warning("The server sends only whole files, so %s is downloaded before its header is read.", name)
    source = wanted.source(folder, choice)
    cache.remember(name.revision, commit.hash, commit.files)  # only now, so that a failed refresh changes nothing
    return source


def _earlier_snapshot(cache: CachedRepository, name: HubName, choice: Choice) -> Snapshot | None:
    """If the hub was needed only to tell which GGUF is meant, a newer version of it is not downloaded unasked."""
    if FORMATS[choice.kind].one_per_repository:
        return None
    snapshots = (each for each in cache.snapshots(name.revision) if each.answers_to(name.revision))
    return next((each for each in snapshots if each.held.issuperset(choice.names.values())), None)
