"""Notices when a batch's input changes under it. The file is read several times, the last of them for hours."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from relume.cli.batch.records import hash_files
from relume.types.errors import InputError


class InputWatch:
    def __init__(self, path: Path) -> None:
        self._path, self._stamp = path, self._stamp_of(path)
        self._hash = hash_files([path])

    @staticmethod
    def _stamp_of(path: Path) -> tuple[int, ...]:
        status = path.stat()
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def check(self, thoroughly: bool = False) -> None:
        """A file that was only touched, or saved again as it was, passes. File times are coarse, so end thoroughly."""
        try:
            stamp = self._stamp_of(self._path)
            if (stamp == self._stamp and not thoroughly) or hash_files([self._path]) == self._hash:
                self._stamp = stamp
                return
        except FileNotFoundError:
            raise self.error("was deleted or moved") from None
        raise self.error()

    def error(self, event: str = "changed") -> InputError:
        return InputError(
            f"{self._path} {event} while the batch ran; the rows written so far answer it as it was, "
            "so put it right and run the command again to go on"
        )

    @contextmanager
    def blamed_for_faults(self) -> Iterator[None]:
        """A file that is cut inside a character or a quote looks malformed, which is not the cause."""
        try:
            yield
        except InputError:
            self.check()
            raise
