"""Gets converted weights: from the cache if they are there, and by conversion if not."""

import errno
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from relume.backends.backend import Backend
from relume.backends.ops import Matrix, Vector
from relume.formats.checkpoint import Checkpoint
from relume.loading.cache import ModelCache
from relume.loading.digests import Identity
from relume.loading.entry import Contents, Entry, Write
from relume.loading.layout import CONVERTER_VERSION, Plan, lay_out
from relume.loading.memory import map_private, warn_if_too_large
from relume.loading.options import LoadOptions, format_size
from relume.loading.stages import Stages
from relume.sources.resolve import Source
from relume.text.spec import TokenizerSpec
from relume.types.errors import ModelError
from relume.types.metrics import LoadReport

if TYPE_CHECKING:
    from relume.loading.convert import Conversion

log = logging.getLogger("relume")

# How long to wait for another process that writes the same entry, before converting without the cache.
LOCK_WAIT_SECONDS = 600.0

Converted = tuple[Contents, NDArray[np.uint8]]


@dataclass(frozen=True, slots=True)
class Recipe:
    """What to make of a checkpoint."""

    plan: Plan
    details: dict[str, Any]  # whatever else is needed to run the weights, as JSON can hold it
    tokenizer: TokenizerSpec | None = None


@dataclass(frozen=True, slots=True)
class LoadedPart:
    weights: dict[str, Matrix | Vector]
    details: dict[str, Any]
    tokenizer: TokenizerSpec | None


class Loader:
    """Loads the parts of one model, such as a decoder and a vision tower, and reports on them together."""

    def __init__(self, options: LoadOptions) -> None:
        self.options = options
        self.stages = Stages()
        self._cache = ModelCache(options.cache_dir) if options.cache_dir else None
        self._all_hit = True

    def load(
        self,
        source: Source,
        part: str,
        read_recipe: Callable[[Checkpoint], Recipe],
        backend: Backend,
        settings: Mapping[str, Any] | None = None,
    ) -> LoadedPart:
        """`read_recipe` runs only on a miss. All it depends on, beside the source's files, belongs in `settings`."""
        job = _Job(source, read_recipe, backend, self.options, self.stages)
        converted = None
        if self._cache:
            own = {"converter": CONVERTER_VERSION, "layout": backend.layout, "quantize": self.options.quantize}
            converted = self._through_cache(self._cache, job, {**(settings or {}), **own, "part": part})
        contents, data = converted or job.convert_in_memory()
        with self.stages.timing("map"):
            return LoadedPart(contents.layout.weights(data, backend), contents.details, contents.tokenizer)

    def report(self, name: str) -> LoadReport:
        cache: Literal["hit", "miss", "off"] = "off" if not self._cache else "hit" if self._all_hit else "miss"
        report = LoadReport(cache=cache, stages=dict(self.stages.times), total=self.stages.total)
        stages = ", ".join(f"{stage} {time:.0f}" for stage, time in report.stages.items())
        log.info("Loaded %s in %.0f ms (cache %s; %s)", name, report.total, cache, stages)
        return report

    def _through_cache(self, cache: ModelCache, job: "_Job", settings: dict[str, Any]) -> Converted | None:
        with self.stages.timing("read"):
            entry = cache.entry_for(job.source.files, settings)
        if not (found := entry.open(self.stages)):
            job.prepare()  # a model that cannot be loaded leaves no entry, and waits for no one
            try:
                with self.stages.timing("write"), entry.locked(LOCK_WAIT_SECONDS):
                    # Another process may have written it meanwhile.
                    return entry.open(self.stages) or self._write(cache, entry, job, settings)
            except (OSError, NotImplementedError) as error:  # the latter from a file system without locks
                reason = getattr(error, "strerror", None) or str(error).rstrip(".")
                log.warning("Loading without the model cache, as %s cannot be written: %s.", cache.folder, reason)
                self._cache = None
                return None
        warn_if_too_large(job.source.name, len(found[1]))
        return found

    def _write(self, cache: ModelCache, entry: Entry, job: "_Job", settings: dict[str, Any]) -> Converted:
        def convert(write: Write) -> None:
            job.convert(write)
            # A file that was too young for the index may have changed without a trace in its times.
            with self.stages.timing("read"):
                if cache.entry_for(job.source.files, settings).folder != entry.folder:
                    raise _changed(job.source)

        self._all_hit = False
        contents = job.contents
        try:
            entry.clear()
            self._make_room(cache, contents.layout.size)
            data = entry.write({"model": job.source.name, "settings": settings}, contents, convert, self.stages)
        except BaseException:
            with suppress(OSError):
                entry.remove()
            raise
        log.info("Wrote %s to the model cache: %s (%s)", job.source.name, entry.folder, format_size(entry.size()))
        with suppress(OSError):
            cache.prune(self.options.cache_limit_bytes)  # others may have written meanwhile
        return contents, data

    def _make_room(self, cache: ModelCache, size: int) -> None:
        from shutil import disk_usage

        limit = self.options.cache_limit_bytes
        if size > limit:
            raise OSError(errno.EFBIG, f"the model needs {format_size(size)}, and cache_limit is {format_size(limit)}")
        cache.prune(limit - size)
        if size > (free := disk_usage(cache.folder).free):
            raise OSError(errno.ENOSPC, f"the model needs {format_size(size)}, and {format_size(free)} is free")


class _Job:
    """One part's conversion. It opens the source only when first asked for something."""

    def __init__(
        self,
        source: Source,
        read_recipe: Callable[[Checkpoint], Recipe],
        backend: Backend,
        options: LoadOptions,
        stages: Stages,
    ) -> None:
        self.source = source
        self._read_recipe = read_recipe
        self._backend = backend
        self._options = options
        self._stages = stages
        self._identities = _identities(source)

    def prepare(self) -> None:
        _ = self._prepared

    @property
    def contents(self) -> Contents:
        return self._prepared[0]

    def convert(self, write: Write) -> None:
        with self._stages.timing("convert"):
            self._prepared[1].run(write)
        if _identities(self.source) != self._identities:
            raise _changed(self.source)

    def convert_in_memory(self) -> Converted:
        data = rest = map_private(self.contents.layout.size)

        def write(piece: NDArray[np.uint8]) -> None:
            nonlocal rest
            rest[: len(piece)] = piece
            rest = rest[len(piece) :]

        self.convert(write)
        data.flags.writeable = False
        return self.contents, data

    @cached_property
    def _prepared(self) -> tuple[Contents, "Conversion"]:
        from relume.loading.convert import Conversion

        with self._stages.timing("read"):
            checkpoint = self.source.open()
            recipe = self._read_recipe(checkpoint)
            layout = lay_out(recipe.plan, self._backend, self._options.quantize)
        warn_if_too_large(self.source.name, layout.size)
        conversion = Conversion(self.source.name, checkpoint, recipe.plan, layout, self._backend, self._options)
        return Contents(layout, recipe.details, recipe.tokenizer), conversion


def _identities(source: Source) -> list[Identity] | None:
    try:
        return [Identity.of(file) for file in source.files.values() if isinstance(file, Path)]
    except OSError:
        return None


def _changed(source: Source) -> ModelError:
    return ModelError(f"{source.name} changed while it was being loaded. Try again when its files are complete.")
