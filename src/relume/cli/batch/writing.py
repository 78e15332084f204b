"""A batch's output file: JSON Lines in input order, which a later run checks and continues.

docs/batch.md specifies the format. Files outlive releases: keys may be added, but those that are
here, and how the hashes are computed, stay as they are for version 1.
"""

import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from relume.cli.batch.reading import MAX_LINE, InputRow
from relume.cli.writing_errors import writing_to
from relume.types.errors import InputError

VERSION = 1
_OPENING = b'{"relume_batch":'
_START_AFRESH = "choose another output file, or delete this one to start afresh"


@dataclass(frozen=True)
class RowResult:
    text: str | None = None
    finish_reason: str | None = None  # "stop" or "length"
    prompt_tokens: int = 0
    generated_tokens: int = 0
    error: str | None = None


def hash_json(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def hash_files(paths: list[Path]) -> str:
    digest: Any = xxhash.xxh3_64()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return str(digest.hexdigest())


def _hash_pictures(row: InputRow) -> str | None:
    """None unless all are here: they may lie on a cluster, or have been cleared away since they were answered."""
    paths = [Path(each) for each in row.image_paths]
    with suppress(OSError):
        return hash_files(paths) if paths and all(path.is_file() for path in paths) else None
    return None


def hash_settings(settings: Mapping[str, Any]) -> str:
    """Options that were not given stay out, so that a release with more options gets the same hash."""
    return hash_json({name: value for name, value in settings.items() if value is not None})


class OutputFile:
    def __init__(self, path: Path, file: BinaryIO, model_hash: str, settings_hash: str) -> None:
        self._path, self._file = path, file
        self._hashes = {"model_hash": model_hash, "settings_hash": settings_hash}
        self.rows = self.errors = 0
        self._size, self._digest = 0, xxhash.xxh3_64()  # of what the file should hold

    def resume(self, rows: Iterator[InputRow]) -> None:
        """Take from `rows` those that the file answers, and drop a torn last line. A refusal changes nothing."""
        self._file.seek(0)
        while line := self._file.readline(16 * MAX_LINE):
            written = line.rstrip(b"\0")  # a power cut can leave zeros in place of the last bytes
            if not line.endswith(b"\n") and (written or self.rows) and _OPENING.startswith(written[: len(_OPENING)]):
                with writing_to(self._path):
                    self._file.truncate(self._size)
                return
            if line.strip():
                self._check(line, next(rows, None))
            self._expect(line)
            if not line.endswith(b"\n"):
                self._append(b"\n")

    def _check(self, line: bytes, row: InputRow | None) -> None:
        try:
            record = json.loads(line)
            version = record["relume_batch"]
        except (ValueError, LookupError, TypeError, RecursionError):
            problem = f"is damaged after row {self.rows}" if self.rows else "exists and is not the output of a batch"
            raise InputError(f"{self._path} {problem}; {_START_AFRESH}") from None
        if version != VERSION:
            raise InputError(f"{self._path} is in format {version!r}, which this release does not know; upgrade Relume")
        if row is None:
            raise InputError(f"{self._path} has more rows than the input; {_START_AFRESH}")
        expected = self._record(row, RowResult())
        for key, problem in (
            ("model_hash", "was written with another model"),
            ("settings_hash", "was written with other options"),
            ("row", f"has lost or gained rows at row {row.number}"),
            ("input_hash", f"answers another input: row {row.number} differs"),
        ):
            if record.get(key) != expected[key]:
                raise InputError(f"{self._path} {problem}; {_START_AFRESH}")
        if (pictures := record.get("pictures_hash")) and _hash_pictures(row) not in (pictures, None):
            raise InputError(f"{self._path} answers another input: row {row.number}'s picture differs; {_START_AFRESH}")
        self.rows += 1
        self.errors += record.get("error") is not None

    def _record(self, row: InputRow, answer: RowResult) -> dict[str, Any]:
        opening = {"relume_batch": VERSION, "row": row.number, "id": row.id}
        return opening | asdict(answer) | {"input_hash": hash_json([row.id, row.prompt, *row.images])} | self._hashes

    def write(self, row: InputRow, answer: RowResult) -> None:
        record = self._record(row, answer)
        if answer.error is None and (pictures := _hash_pictures(row)):
            record["pictures_hash"] = pictures
        line = json.dumps(record, ensure_ascii=False, separators=(",", ":")) + "\n"
        if os.fstat(self._file.fileno()).st_size != self._size:
            raise self._changed()
        self._append(line.encode(errors="backslashreplace"))  # half an emoji in an id stays a JSON escape
        self.rows += 1
        self.errors += answer.error is not None
        if not self._is_in_place():
            raise self._gone()

    def finish(self) -> None:
        """Make the rows durable, and check that the file holds just them."""
        with writing_to(self._path):
            os.fsync(self._file.fileno())
        if not self._is_in_place():
            raise self._gone()
        if hash_files([self._path]) != self._digest.hexdigest():
            raise self._changed()

    def rescue(self) -> Path | None:
        """A file that has lost its name can be read for as long as it is open. Returns its copy, if it needed one."""
        if self._is_in_place() or not self._size:
            return None
        folder = self._path.parent if self._path.parent.is_dir() else None
        descriptor, name = tempfile.mkstemp(self._path.suffix, f"{self._path.stem[:50]}-rescued-", folder)
        with writing_to(name), os.fdopen(descriptor, "wb") as copy:
            self._file.seek(0)
            shutil.copyfileobj(self._file, copy)
        return Path(name)

    def _append(self, data: bytes) -> None:
        with writing_to(self._path):
            self._file.write(data)
            self._file.flush()
        self._expect(data)

    def _expect(self, data: bytes) -> None:
        self._size += len(data)
        self._digest.update(data)

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _gone(self) -> InputError:
        return InputError(f"{self._path} was deleted, moved or replaced while the batch ran")

    def _changed(self) -> InputError:
        return InputError(
            f"{self._path} was changed by another program while the batch ran; "
            "run the command again to check it and go on"
        )


@contextmanager
def open_output(path: Path, model_hash: str, settings_hash: str) -> Iterator[OutputFile]:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file; name a file for the output")
    file = path.open("a+b")
    output = OutputFile(path, file, model_hash, settings_hash)
    try:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another batch is writing to {path}; wait for it to end") from None
        yield output
    except InputError as error:
        if copy := output.rescue():
            raise InputError(f"{error}; its rows are saved in {copy}, so give that as --output to go on") from None
        raise
    finally:
        with suppress(OSError):  # closing tries a failed write again, and its error would hide the one with the name
            file.close()
