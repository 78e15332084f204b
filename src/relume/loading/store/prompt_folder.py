"""A user's part of the cache folder for prompts, and keeping it within its size."""

import errno
import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from relume.loading.options import format_size
from relume.loading.store.prompt_files import (
    FORMAT_VERSION,
    PromptFiles,
    StoredFile,
    is_own_folder,
    make_private_folder,
    open_private_file,
)

_USAGE = "usage"  # the bytes of all blocks, so that a writer need not list them. Its lock is the whole folder's
_USAGE_DIGITS = 20
_LOCK_WAIT_SECONDS = 5.0
_FILLED_AFTER_PRUNING = 0.9  # of the limit, so that the next blocks need no pruning
_LEFT_FREE, _LEFT_FREE_SHARE = 2 * 10**9, 0.1  # of the disk, whichever is less
_ABANDONED_AFTER_NS = 600 * 10**9


class PromptFolder:
    """Each user has one, since a cache folder may be shared."""

    def __init__(self, cache_folder: Path) -> None:
        self.path = cache_folder / f"relume-prompts-{os.geteuid()}"

    def files_for(self, key: bytes) -> PromptFiles:
        return PromptFiles(self.path / f"v{FORMAT_VERSION}-{key.hex()}")

    def models(self) -> list[PromptFiles]:
        """Also those that other releases wrote."""
        folders = sorted(self.path.glob("v*")) if is_own_folder(self.path) else []
        named = (folder for folder in folders if re.fullmatch(r"v\d+-[0-9a-f]{32}", folder.name))
        return [PromptFiles(folder) for folder in named if is_own_folder(folder)]

    def create(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        make_private_folder(self.path)

    def reserve(self, size: int, limit: int, last_used: int) -> None:
        """Make room for a block at the cost of those used before `last_used`, or raise `OSError`."""
        with self._usage_file() as usage:
            recorded = usage.read()
            is_known = recorded.isdigit() and len(recorded) == _USAGE_DIGITS
            total = int(recorded) if is_known else sum(each.size for each in self._stored())
            if total + size > min(limit, total + self._spare_on_disk()):
                stored = self._stored()  # the record is too high if files were removed by hand
                total = sum(each.size for each in stored)
                room = min(limit, total + self._spare_on_disk())
                future = (
                    time.time_ns() + _ABANDONED_AFTER_NS
                )  # a clock that was once wrong must not pin blocks for good
                older = [each for each in stored if not last_used <= each.last_used <= future]
                total -= _remove_oldest(older, total + size - int(room * _FILLED_AFTER_PRUNING))
                if total + size > room:
                    _record(usage, total)
                    full = "the disk is nearly full" if room < limit else f"its limit is {format_size(limit)}"
                    raise OSError(errno.ENOSPC, f"there is no room for all of a prompt, since {full}")
            _record(usage, total + size)

    def prune(self, limit: int) -> int:
        """Remove what dead writers left, then the least recently used down to `limit`. Returns the bytes removed."""
        if not (models := self.models()):
            return 0
        with self._usage_file() as usage:
            stored, long_ago = self._stored(), time.time_ns() - _ABANDONED_AFTER_NS
            total = sum(each.size for each in stored)
            removed = sum(_remove(each) for each in stored if each.is_unfinished and each.last_used < long_ago)
            removed += _remove_oldest(stored, total - removed - limit)
            _record(usage, total - removed)
            for files in models:
                files.remove_if_empty()
        return removed

    def size(self) -> int:
        return sum(each.size for each in self._stored())

    def _stored(self) -> list[StoredFile]:
        return [each for files in self.models() for each in files.stored()]

    def _spare_on_disk(self) -> int:
        """Below 0 if less is free than should be."""
        disk = os.statvfs(self.path)
        return disk.f_bavail * disk.f_frsize - min(_LEFT_FREE, int(disk.f_blocks * disk.f_frsize * _LEFT_FREE_SHARE))

    @contextmanager
    def _usage_file(self) -> Iterator[FileIO]:
        """Locked. `filelock` would empty the file, and importing it would hold up a running step."""
        with FileIO(open_private_file(self.path / _USAGE, os.O_RDWR), "r+") as file:
            deadline = time.monotonic() + _LOCK_WAIT_SECONDS  # its holder may have been suspended
            while not _try_lock(file):
                if time.monotonic() > deadline:
                    raise TimeoutError(errno.ETIMEDOUT, "another process keeps the prompt cache locked")
                time.sleep(0.002)
            try:
                yield file
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if the process has forked meanwhile


def _try_lock(file: FileIO) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _record(usage: FileIO, total: int) -> None:
    os.pwrite(usage.fileno(), b"%0*d" % (_USAGE_DIGITS, max(0, total)), 0)
    if usage.tell() > _USAGE_DIGITS:
        usage.truncate(_USAGE_DIGITS)


def _remove_oldest(stored: list[StoredFile], wanted: int) -> int:
    """Until `wanted` bytes are gone, or all. Returns how many are."""
    removed = 0
    for each in sorted(stored):
        if removed >= wanted:
            break
        removed += _remove(each)
    return removed


def _remove(stored: StoredFile) -> int:
    try:
        Path(stored.path).unlink()
    except OSError:
        return 0
    return stored.size
