"""Gets converted weights: from the cache if they are there, and by conversion if not."""

import errno
import logging
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relume.backends.backend import Backend
from relume.backends.ops import Matrix, Vector
from relume.formats.checkpoint import Checkpoint
from relume.loading.memory import warn_if_too_large
from relume.loading.options import LoadOptions, format_size
from relume.loading.placement import CONVERTER_VERSION
from relume.loading.recipe import Recipe
from relume.loading.stages import Stages
from relume.loading.store.cache import ModelCache
from relume.loading.store.entry import Contents, Entry
from relume.sources.resolve import Source
from relume.text.spec import TokenizerSpec
from relume.types.metrics import LoadReport

if TYPE_CHECKING:
    from relume.loading.convert import Conversion

log = logging.getLogger("relume")

# How long to wait for another process that writes the same entry, before converting without the cache.
LOCK_WAIT_SECONDS = 600.0

Converted = tuple[Contents, NDArray[np.uint8]]


class LoadedPart(NamedTuple):
    weights: dict[str, Matrix | Vector]
    details: dict[str, Any]
    tokenizer: TokenizerSpec | None
    weight_bytes: int
    key: str | None  # the same only for the same weights and details. None without a cache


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
        settings = self._all_settings(part, backend, settings or {})
        with self.stages.timing("read"):
            entry = self._cache.entry_for(source.files, settings) if self._cache else None
        if entry and (converted := entry.open(self.stages)):
            warn_if_too_large(source.name, converted[0].placement.size)
        else:
            from relume.loading.convert import Conversion

            conversion = Conversion(source, read_recipe, backend, self.options, self.stages)
            warn_if_too_large(source.name, conversion.contents.placement.size)
            converted = self._convert(conversion, entry, settings)
        contents, data = converted
        with self.stages.timing("map"):
            weights = contents.placement.weights(data, backend)
        key = entry.folder.name if entry else None
        return LoadedPart(weights, contents.details, contents.tokenizer, contents.placement.size, key)

    def has_converted(self, source: Source, part: str, backend: Backend, settings: Mapping[str, Any]) -> bool:
        """Whether the cache has what `load` would give."""
        settings = self._all_settings(part, backend, settings)
        with self.stages.timing("read"):
            return bool(self._cache and self._cache.entry_for(source.files, settings).manifest())

    def tune(self, backend: Backend, weights: Mapping[str, Matrix | Vector]) -> None:
        """Give the native kernels their fastest settings, if there is a cache to remember those in."""
        if self._cache and (processor := getattr(backend, "processor", None)):
            from relume.loading.store.tunings import apply_tuning

            with self.stages.timing("map"):
                apply_tuning(processor, weights.values(), self._cache.folder)

    def report(self, name: str) -> LoadReport:
        cache: Literal["hit", "miss", "off"] = "off" if not self._cache else "hit" if self._all_hit else "miss"
        report = LoadReport(cache=cache, stages=dict(self.stages.times), total=self.stages.total)
        stages = ", ".join(f"{stage} {time:.0f}" for stage, time in report.stages.items())
        log.info("Loaded %s in %.0f ms (cache %s; %s)", name, report.total, cache, stages)
        return report

    def _all_settings(self, part: str, backend: Backend, settings: Mapping[str, Any]) -> dict[str, Any]:
        own = {"part": part, "converter": CONVERTER_VERSION, "layout": backend.layout}
        return {**settings, **own, "quantize": self.options.quantize}

    def _convert(self, conversion: "Conversion", entry: Entry | None, settings: Mapping[str, Any]) -> Converted:
        if self._cache and entry:
            try:
                with self.stages.timing("write"), entry.locked(LOCK_WAIT_SECONDS):
                    # Another process may have written it meanwhile.
                    return entry.open(self.stages) or self._write(self._cache, entry, conversion, settings)
            except (OSError, NotImplementedError) as error:  # the latter from a file system without locks
                reason = getattr(error, "strerror", None) or str(error).rstrip(".")
                log.warning("Loading without the model cache, as %s cannot be written: %s.", self._cache.folder, reason)
                self._cache = None
        return conversion.contents, conversion.in_memory()

    def _write(
        self, cache: ModelCache, entry: Entry, conversion: "Conversion", settings: Mapping[str, Any]
    ) -> Converted:
        source, contents = conversion.source, conversion.contents
        self._all_hit = False
        try:
            entry.clear()
            self._make_room(cache, contents.placement.size)
            with closing(conversion.converted()) as pieces:
                data, digest = entry.write_weights(pieces)
            # A file that was too young for the index may have changed without a trace in its times.
            with self.stages.timing("read"):
                if cache.entry_for(source.files, settings).folder != entry.folder:
                    raise conversion.source_changed()
            entry.finish({"model": source.name, "settings": settings}, contents, digest)
        except BaseException:
            with suppress(OSError):
                entry.remove()
            raise
        log.info("Wrote %s to the model cache: %s (%s)", source.name, entry.folder, format_size(entry.size()))
        with suppress(OSError):
            cache.prune(self.options.cache_limit_bytes)  # others may have written meanwhile
        return contents, data

    def _make_room(self, cache: ModelCache, size: int) -> None:
        from shutil import disk_usage

        limit = self.options.cache_limit_bytes
        if size > limit:
            raise OSError(errno.EFBIG, f"the model needs {format_size(size)}, and cache_limit is {format_size(limit)}")
        cache.prune(limit - size)
        if size > disk_usage(cache.folder).free:
            cache.remove_outdated()  # or an upgrade would leave a large model without the cache for good
        if (lacking := size - disk_usage(cache.folder).free) > 0:
            from relume.loading.store.prompt_folder import PromptFolder

            prompts = PromptFolder(cache.folder)
            if lacking <= (held := prompts.size()):  # prompts give way to a model, if that is of any use
                prompts.prune(held - lacking)
        if size > (free := disk_usage(cache.folder).free):
            raise OSError(errno.ENOSPC, f"the model needs {format_size(size)}, and {format_size(free)} is free")
