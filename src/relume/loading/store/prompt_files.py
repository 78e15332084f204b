"""The prompt cache's files: one for each block, in a folder for each model and set of options.

A file is the block's bytes and then a checksum of its name and those bytes. It gets its name only when it is whole and
is never rewritten, so readers need no lock. Nothing is synced: what a power cut tears fails its checksum.
"""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader, BufferedWriter
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from relume.loading.store.records import encode_record, read_record

FORMAT_VERSION = 1
CHECKSUM_BYTES = 16
SLICE_BYTES = 1 << 20  # small enough to be hashed while it is still in the CPU's cache
LABEL = "label.json"
_UNFINISHED = ".new"


class StoredFile(NamedTuple):
    last_used: int  # its modification time, in nanoseconds
    size: int
    path: str

    @property
    def is_unfinished(self) -> bool:
        return self.path.endswith(_UNFINISHED)


class PromptFiles:
    """The blocks that share all that shapes their bits, but for the prompt."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def is_this_format(self) -> bool:
        return self.folder.name.startswith(f"v{FORMAT_VERSION}-")

    def label(self) -> str | None:
        label: str | None = read_record(self.folder / LABEL)
        return label

    def create(self, label: str) -> None:
        make_private_folder(self.folder)
        if self.label() is None:
            with self._new_file(LABEL) as file:
                file.write(encode_record(label))

    def last_used(self, name: str, block_bytes: int) -> int | None:
        """None if the block is not there."""
        try:
            status = os.lstat(f"{self.folder}/{name}")
        except OSError:
            return None
        return status.st_mtime_ns if _is_own_file(status) and status.st_size == block_bytes + CHECKSUM_BYTES else None

    def mark_used(self, name: str, when: int) -> None:
        with suppress(OSError):  # a read-only cache still serves what it has
            os.utime(f"{self.folder}/{name}", ns=(when, when))

    def read(self, name: str, block: memoryview) -> bool:
        """Fill `block`. If that fails, its content is undefined, and the file is removed, to be written anew."""
        slices = (block[start : start + SLICE_BYTES] for start in range(0, len(block), SLICE_BYTES))
        with suppress(OSError), self._open(name) as file:
            if _is_own_file(os.fstat(file.fileno())) and _matches_checksum(file, name, slices):
                return True
        with suppress(OSError):
            (self.folder / name).unlink()
        return False

    def write(self, name: str, slices: Iterable[memoryview], last_used: int) -> None:
        """If `slices` raises, no file is left."""
        checksum = xxh3_128(name.encode())
        with self._new_file(name) as file:
            for each in slices:
                checksum.update(each)
                file.write(each)
            file.write(checksum.digest())
            file.flush()
            os.utime(file.fileno(), ns=(last_used, last_used))

    def stored(self) -> list[StoredFile]:
        """The blocks, whole or not."""
        found = []
        with suppress(OSError), os.scandir(self.folder) as entries:
            for entry in entries:
                if re.fullmatch(r"[0-9a-f]{40}|.+\.new", entry.name):
                    with suppress(OSError):  # another process has removed it
                        status = entry.stat(follow_symlinks=False)
                        found.append(StoredFile(status.st_mtime_ns, status.st_size, entry.path))
        return found

    def remove_damaged(self) -> int:
        """Read every byte, and return how many blocks were damaged."""
        buffer, damaged = memoryview(bytearray(SLICE_BYTES)), 0
        for stored in self.stored():
            name, size = Path(stored.path).name, stored.size - CHECKSUM_BYTES
            if stored.is_unfinished:
                continue
            with suppress(FileNotFoundError), self._open(name) as file:
                slices = (buffer[: size - start] for start in range(0, size, SLICE_BYTES))
                if not _matches_checksum(file, name, slices):
                    Path(stored.path).unlink()
                    damaged += 1
        return damaged

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            if all(path.name == LABEL for path in self.folder.iterdir()):
                (self.folder / LABEL).unlink(missing_ok=True)
                self.folder.rmdir()

    def _open(self, name: str) -> BufferedReader:
        # Without O_NONBLOCK, a named pipe in the file's place would wait for ever.
        return os.fdopen(os.open(f"{self.folder}/{name}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")

    @contextmanager
    def _new_file(self, name: str) -> Iterator[BufferedWriter]:
        unfinished = self.folder / f"{os.urandom(8).hex()}{_UNFINISHED}"
        try:
            with os.fdopen(open_private_file(unfinished, os.O_WRONLY | os.O_EXCL), "wb") as file:
                yield file
            unfinished.replace(self.folder / name)
        except BaseException:
            with suppress(OSError):
                unfinished.unlink()
            raise


def open_private_file(path: Path, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with suppress(OSError):
        os.fchmod(descriptor, 0o600)  # the umask may have taken the owner's own rights
    return descriptor


def make_private_folder(folder: Path) -> None:
    """Raises if it cannot be made private, as when another user has taken the name."""
    with suppress(FileExistsError):
        folder.mkdir(0o700)
    if not is_own_folder(folder):
        raise PermissionError(f"{folder.name} is not a folder of this user's")
    if stat.S_IMODE(folder.lstat().st_mode) != 0o700:
        folder.chmod(0o700)
    if folder.lstat().st_mode & 0o077:
        raise PermissionError("its file system cannot keep other users out")


def is_own_folder(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def _is_own_file(status: os.stat_result) -> bool:
    """Another user's file could change this one's answers."""
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


def _matches_checksum(file: BufferedReader, name: str, slices: Iterable[memoryview]) -> bool:
    """Reads the file into `slices`, one after the other."""
    checksum = xxh3_128(name.encode())
    for each in slices:
        if file.readinto(each) != len(each):
            return False
        checksum.update(each)
    return file.read(CHECKSUM_BYTES + 1) == checksum.digest()
