"""One entry of the model cache: a folder with a manifest, the converted weights and the tokenizer.

The manifest is written last and removed first, and holds the hashes of the other files. No file is ever
rewritten in place. So a reader needs no lock, and keeps what it has mapped even if the entry is removed.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from relume.loading.memory import map_file
from relume.loading.placement import CONVERTER_VERSION, Placement
from relume.loading.stages import Stages
from relume.loading.store.digests import TIME_STEP_NS, DigestIndex, Identity, hash_file
from relume.loading.store.records import encode_record, read_record
from relume.text.spec import TokenizerSpec

MANIFEST, NEW_MANIFEST, WEIGHTS, TOKENIZER = "manifest.json", "manifest.new", "weights.bin", "tokenizer.json"
VOCABULARY, LOCK = "vocabulary.bin", "lock"
_CONTENTS = (MANIFEST, NEW_MANIFEST, WEIGHTS, TOKENIZER, VOCABULARY)


class Contents(NamedTuple):
    """All that an entry holds beside the weights' bytes."""

    placement: Placement
    details: dict[str, Any]
    tokenizer: TokenizerSpec | None


class Entry:
    def __init__(self, folder: Path, index: DigestIndex) -> None:
        self.folder = folder
        self._index = index

    def manifest(self) -> dict[str, Any] | None:
        manifest: dict[str, Any] | None = read_record(self.folder / MANIFEST)
        return manifest if manifest and manifest["entry"] == self.folder.name else None

    def is_outdated(self) -> bool:
        """Whether an older converter wrote it. Only an older release that shares the folder can still use it."""
        return bool((manifest := self.manifest()) and manifest["settings"]["converter"] < CONVERTER_VERSION)

    def size(self) -> int:
        return sum(status.st_size for name in _CONTENTS if (status := self._status(name)))

    def last_used(self) -> float:
        return status.st_mtime if (status := self._status(MANIFEST)) else 0.0

    def open(self, stages: Stages) -> tuple[Contents, NDArray[np.uint8]] | None:
        """The entry with its weights mapped, or None if it is absent or damaged."""
        try:
            with stages.timing("map"):
                if not (manifest := self.manifest()):
                    return None
                with (self.folder / WEIGHTS).open("rb") as file:
                    if self._index.digest(self.folder / WEIGHTS, file) != manifest["digests"][WEIGHTS]:
                        return None
                    data = map_file(file)
            with stages.timing("tokenizer"):
                digests = manifest["digests"]
                files = {name: (self.folder / name).read_bytes() for name in (TOKENIZER, VOCABULARY) if name in digests}
                if any(xxh3_128_hexdigest(content) != digests[name] for name, content in files.items()):
                    return None
        except OSError:
            return None
        with suppress(OSError):
            os.utime(self.folder / MANIFEST)
        tokenizer = TokenizerSpec(files[TOKENIZER], manifest["tokenizer"], files.get(VOCABULARY)) if files else None
        return Contents(Placement(**manifest["layout"]), manifest["details"], tokenizer), data

    def is_sound(self) -> bool:
        """Read every byte, whatever the index says."""
        if not (manifest := self.manifest()):
            return False
        try:
            for name, digest in manifest["digests"].items():
                with (self.folder / name).open("rb") as file:
                    if hash_file(file) != digest:
                        return False
        except (FileNotFoundError, IsADirectoryError):
            return False
        return True

    @contextmanager
    def locked(self, timeout: float) -> Iterator[None]:
        """Keep other writers and removers out, or raise `TimeoutError`. A lock ends with its process."""
        from filelock import FileLock

        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / LOCK, timeout=timeout):
            self.folder.mkdir(exist_ok=True)  # the lock's last holder may have removed it
            yield

    def write_weights(self, pieces: Iterable[NDArray[np.uint8]]) -> tuple[NDArray[np.uint8], str]:
        """Return the weights mapped, and their hash. The caller holds the lock and has cleared the entry."""
        from relume.loading.store.writer import write_pieces

        with (self.folder / WEIGHTS).open("xb+") as file:
            digest = write_pieces(file, pieces)
            # Dated back, so that even a write within the same tick of the clock shows.
            os.utime(file.fileno(), ns=(time.time_ns(), time.time_ns() - 2 * TIME_STEP_NS))
            os.fsync(file.fileno())
            self._index.remember(self.folder / WEIGHTS, Identity.of(file.fileno()), digest)
            return map_file(file), digest

    def finish(self, label: dict[str, Any], contents: Contents, weights_digest: str) -> None:
        """Write the rest, after the weights. Only now can the entry be opened."""
        digests = {WEIGHTS: weights_digest}
        manifest = {"entry": self.folder.name, **label, "digests": digests, "details": contents.details}
        if contents.tokenizer:
            for name, content in ((TOKENIZER, contents.tokenizer.definition), (VOCABULARY, contents.tokenizer.index)):
                if content:
                    self._write_file(name, content)
                    digests[name] = xxh3_128_hexdigest(content)
            manifest["tokenizer"] = contents.tokenizer.settings
        self._write_file(NEW_MANIFEST, encode_record(manifest | {"layout": contents.placement._asdict()}))
        (self.folder / NEW_MANIFEST).replace(self.folder / MANIFEST)

    def clear(self) -> None:
        for name in _CONTENTS:
            (self.folder / name).unlink(missing_ok=True)

    def remove(self) -> None:
        """The caller holds the lock. A folder that someone has put other files in stays, with those files."""
        self.clear()
        with suppress(OSError):
            (self.folder / LOCK).unlink(missing_ok=True)
            self.folder.rmdir()

    def _status(self, name: str) -> os.stat_result | None:
        try:
            return (self.folder / name).stat()
        except OSError:
            return None

    def _write_file(self, name: str, content: bytes) -> None:
        with (self.folder / name).open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
