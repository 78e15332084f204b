"""Hashes of files' content, with an index that spares reading a file which nothing has touched."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from xxhash import xxh3_128, xxh3_128_hexdigest

from relume.loading.store.records import encode_record, read_record

# The coarsest file times (FAT's) step by this much. A file younger than that can change again and keep its times.
TIME_STEP_NS = 2_000_000_000


class Identity(NamedTuple):
    """What a write to a file changes. Its modification time can be put back, but its change time cannot."""

    size: int
    modified: int
    changed: int
    inode: int

    @classmethod
    def of(cls, file: Path | int) -> "Identity":
        status = os.stat(file)  # noqa: PTH116
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def hash_file(file: BinaryIO) -> str:
    digest, buffer = xxh3_128(), memoryview(bytearray(1 << 18))
    while count := file.readinto(buffer):  # type: ignore[attr-defined]
        digest.update(buffer[:count])
    return digest.hexdigest()


class DigestIndex:
    """One record a path, so that processes need no lock: a torn record only costs hashing the file again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def digest(self, path: Path, file: BinaryIO) -> str:
        """The hash of `file`, which was just opened from `path`."""
        now, identity = time.time_ns(), Identity.of(file.fileno())
        record = read_record(self._record_path(path))
        if record and Identity(*record["identity"]) == identity:
            return str(record["digest"])
        digest = hash_file(file)
        if now - identity.changed > TIME_STEP_NS and Identity.of(file.fileno()) == identity:
            self.remember(path, identity, digest)
        return digest

    def remember(self, path: Path, identity: Identity, digest: str) -> None:
        record = {"path": str(path.absolute()), "identity": identity, "digest": digest}
        with suppress(OSError):  # a read-only cache still serves its entries
            self._folder.mkdir(parents=True, exist_ok=True)
            self._record_path(path).write_bytes(encode_record(record))

    def paths(self) -> list[Path]:
        return [Path(record["path"]) for file in sorted(self._folder.glob("*.json")) if (record := read_record(file))]

    def tidy(self) -> None:
        """Drop the records of files that are gone or changed."""
        for record_path in self._folder.glob("*.json"):
            if re.fullmatch("[0-9a-f]{32}", record_path.stem) and not _is_current(record_path):
                with suppress(OSError):
                    record_path.unlink()

    def _record_path(self, path: Path) -> Path:
        return self._folder / f"{xxh3_128_hexdigest(os.fsencode(path.absolute()))}.json"


def _is_current(record_path: Path) -> bool:
    record = read_record(record_path)
    try:
        return bool(record) and Identity.of(Path(record["path"])) == Identity(*record["identity"])
    except OSError:
        return False
