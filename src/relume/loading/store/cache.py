"""The model cache's folder: the names of its entries, and keeping it within its size."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from relume.loading.store.digests import DigestIndex
from relume.loading.store.entry import Entry
from relume.types.errors import ModelError


class ModelCache:
    """The folder may hold other people's files too. Only those with the names below are ever touched."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111 - Path.expanduser can raise
        self._index = DigestIndex(self.folder / "relume-index")

    def entry_for(self, files: Mapping[str, Path | bytes], settings: Mapping[str, Any]) -> Entry:
        """The entry, written or not, for files of this content converted with these settings."""
        digests = {role: self._digest(file) for role, file in files.items()}
        key = xxh3_128_hexdigest(json.dumps([digests, settings], sort_keys=True).encode())
        return Entry(self.folder / f"relume-{key}", self._index)

    def entries(self) -> list[Entry]:
        """All entries, whole or not, the most recently used first."""
        folders = [
            folder
            for folder in self.folder.glob("relume-*")
            if re.fullmatch("relume-[0-9a-f]{32}", folder.name) and folder.is_dir() and not folder.is_symlink()
        ]
        return sorted((Entry(folder, self._index) for folder in folders), key=Entry.last_used, reverse=True)

    def hashed_files(self) -> list[Path]:
        """Where the files lay that loads have read."""
        return self._index.paths()

    def prune(self, limit: int) -> list[int]:
        """Remove what dead writers left, then whole entries down to `limit`. Return their sizes."""
        entries = [(entry, entry.size()) for entry in sorted(self.entries(), key=_worth)]
        total = sum(size for _, size in entries)
        removed = []
        for entry, size in entries:
            if total > limit or not entry.manifest():
                # One that is being written, or is another user's, stays.
                with suppress(OSError), entry.locked(timeout=0):
                    if total > limit or not entry.manifest():  # its writer may just have finished
                        entry.remove()
                        total -= size
                        removed.append(size)
        self._index.tidy()
        return removed

    def remove_outdated(self) -> None:
        for entry in filter(Entry.is_outdated, self.entries()):
            with suppress(OSError), entry.locked(timeout=0):
                entry.remove()

    def _digest(self, file: Path | bytes) -> str:
        if not isinstance(file, Path):
            return xxh3_128_hexdigest(file)
        try:
            with file.open("rb") as stream:
                return self._index.digest(file, stream)
        except OSError as error:
            raise ModelError(f"Cannot read {file}: {error.strerror}. Check the file and its permissions.") from error


def _worth(entry: Entry) -> tuple[bool, bool, float]:
    """Unfinished entries go first, then outdated ones, and then the least recently used."""
    return bool(entry.manifest()), not entry.is_outdated(), entry.last_used()
