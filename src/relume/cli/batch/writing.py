"""A batch's output file: JSON Lines in input order, which a later run checks and continues."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from relume.cli.batch.journal import RetryJournal, is_torn
from relume.cli.batch.reading import MAX_LINE, InputRow
from relume.cli.batch.records import (
    OPENING,
    VERSION,
    Record,
    RowResult,
    as_line,
    has_failed,
    has_other_pictures,
    hash_files,
    hash_input,
    hash_json,
    make_record,
)
from relume.cli.whole_files import whole_or_not_at_all
from relume.cli.writing_errors import writing_to
from relume.types.errors import InputError

START_AFRESH = "choose another output file, or delete this one to start afresh"
_IF_ROWS_MOVED = "add --retry-errors to keep the answers that still fit, or choose another output file"
_IF_OPTIONS_DIFFER = (
    "give the same again, or choose another output file. A higher --max-new-tokens needs --retry-errors"
)
_FIELDS: Record = {"row": int, "id": str | int, "input_hash": str, "generated_tokens": int}  # what is relied on


class MismatchError(InputError):
    """The file does not fit the input or the options as it is. `realign` may make it fit."""


class OutputFile:
    def __init__(self, path: Path, model_hash: str, settings_hash: str) -> None:
        self.path, self._file, self._journal = path, _open_locked(path), RetryJournal(path)
        self.hashes = {"model_hash": model_hash, "settings_hash": settings_hash}
        self.rows = 0
        self.to_retry: dict[int, str] = {}  # for each such row, the hash of the record that it has now
        self._size, self._digest = 0, xxhash.xxh3_64()  # of what the file should hold

    def resume(self, rows: Iterable[InputRow], retry_errors: bool) -> None:
        """Check the file against `rows`, and drop a torn last line. A refusal changes no row."""
        if self._journal.path.exists():
            self._take_in_journal()
        self.rows, self.to_retry, remaining = 0, {}, iter(rows)
        self._size, self._digest, line = 0, xxhash.xxh3_64(), b"\n"
        for line, record in self._lines():
            if record is not None:
                self._check(record, next(remaining, None), retry_errors)
            self._expect(line)
        if os.fstat(self._file.fileno()).st_size > self._size:
            with writing_to(self.path):
                self._file.truncate(self._size)
        if not line.endswith(b"\n"):
            self._append(b"\n")

    def needs(self, row: InputRow) -> bool:
        return row.number > self.rows or row.number in self.to_retry

    def records(self) -> Iterator[Record]:
        return (record for _, record in self._lines() if record is not None)

    def _lines(self) -> Iterator[tuple[bytes, Record | None]]:
        """All but a torn last one. A blank line has no record."""
        self._file.seek(0)
        rows = 0
        while line := self._file.readline(16 * MAX_LINE):
            if not line.endswith(b"\n") and (rows or line.strip(b"\0")) and is_torn(line, OPENING):
                return
            yield line, self._parse(line, rows) if line.strip() else None
            rows += bool(line.strip())

    def _parse(self, line: bytes, rows_before: int) -> Record:
        try:
            record: Record = json.loads(line)
            version = record["relume_batch"]
            if version == VERSION and not all(isinstance(record[key], kind) for key, kind in _FIELDS.items()):
                raise TypeError
        except (ValueError, LookupError, TypeError, RecursionError):
            problem = (
                f"is damaged after row {rows_before}" if rows_before else "exists and is not the output of a batch"
            )
            raise InputError(f"{self.path} {problem}; {START_AFRESH}") from None
        if version != VERSION:
            raise InputError(f"{self.path} is in format {version!r}, which this release does not know; upgrade Relume")
        return record

    def check_origin(self, record: Record) -> None:
        if record.get("model_hash") != self.hashes["model_hash"]:
            raise InputError(f"{self.path} was written with another model; {START_AFRESH}")
        if record.get("settings_hash") != self.hashes["settings_hash"]:
            raise MismatchError(f"{self.path} was written with other options; {_IF_OPTIONS_DIFFER}")

    def _check(self, record: Record, row: InputRow | None, retry_errors: bool) -> None:
        self.check_origin(record)
        if row is None:
            raise MismatchError(f"{self.path} has more rows than the input; {_IF_ROWS_MOVED}")
        if record.get("row") != row.number:
            raise MismatchError(f"{self.path} has lost or gained rows at row {row.number}; {_IF_ROWS_MOVED}")
        differs = record.get("input_hash") != hash_input(row)
        if has_failed(record):
            if differs or retry_errors:
                self.to_retry[row.number] = hash_json(record)
        elif differs or has_other_pictures(record, row):
            what = f"row {row.number}" if differs else f"row {row.number}'s picture"
            raise MismatchError(f"{self.path} answers another input: {what} differs; {_IF_ROWS_MOVED}")
        self.rows += 1

    def write(self, row: InputRow, answer: RowResult) -> None:
        """Rows come in order, so those that are tried again come before the new ones."""
        record = make_record(row, answer, self.hashes)
        if os.fstat(self._file.fileno()).st_size != self._size:
            raise self._changed()
        if replaced := self.to_retry.pop(row.number, None):
            self._journal.add(replaced, record)
            if not self.to_retry:
                self.finish()
                self._take_in_journal()
        else:
            self._append(as_line(record))
            self.rows += 1
        if not self._is_in_place():
            raise self._gone()

    def _take_in_journal(self) -> None:
        retried = self._journal.read()

        def newest(line: bytes, record: Record | None) -> bytes:
            new = retried.get(hash_json(record)) if record and has_failed(record) else None
            return line if new is None else as_line(new)

        self.rewrite(newest(*each) for each in self._lines())
        self._journal.path.unlink()

    def rewrite(self, lines: Iterable[bytes]) -> None:
        """A crash leaves the old file or the new one."""
        size, digest = 0, xxhash.xxh3_64()
        with whole_or_not_at_all(self.path) as draft:
            for line in lines:
                size += draft.write(line)
                digest.update(line)
        self._size = 0  # the old file has lost its name, but needs no rescue
        old, self._file = self._file, _open_locked(self.path)
        old.close()
        self._size, self._digest = size, digest

    def finish(self) -> None:
        """Make the rows durable, and check that the file holds just them."""
        with writing_to(self.path):
            os.fsync(self._file.fileno())
        if not self._is_in_place():
            raise self._gone()
        if hash_files([self.path]) != self._digest.hexdigest():
            raise self._changed()

    def close(self) -> None:
        with suppress(OSError):  # closing tries a failed write again, and its error would hide the one with the name
            self._file.close()

    def rescue(self) -> Path | None:
        """A file that has lost its name can be read for as long as it is open. Returns its copy, if it needed one."""
        if self._is_in_place() or not self._size:
            return None
        copy = self.save_copy("rescued")
        with suppress(FileNotFoundError):
            shutil.move(self._journal.path, RetryJournal(copy).path)
        return copy

    def save_copy(self, label: str) -> Path:
        folder = self.path.parent if self.path.parent.is_dir() else None
        descriptor, name = tempfile.mkstemp(self.path.suffix, f"{self.path.stem[:50]}-{label}-", folder)
        with writing_to(name), os.fdopen(descriptor, "wb") as copy:
            self._file.seek(0)
            shutil.copyfileobj(self._file, copy)
            copy.flush()
            os.fsync(descriptor)
        return Path(name)

    def _append(self, data: bytes) -> None:
        with writing_to(self.path):
            self._file.write(data)
            self._file.flush()
        self._expect(data)

    def _expect(self, data: bytes) -> None:
        self._size += len(data)
        self._digest.update(data)

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _gone(self) -> InputError:
        return InputError(f"{self.path} was deleted, moved or replaced while the batch ran")

    def _changed(self) -> InputError:
        return InputError(
            f"{self.path} was changed by another program while the batch ran; "
            "run the command again to check it and go on"
        )


def _open_locked(path: Path) -> BinaryIO:
    file = path.open("a+b")
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise InputError(f"another batch is writing to {path}; wait for it to end") from None
    return file


@contextmanager
def open_output(path: Path, model_hash: str, settings_hash: str) -> Iterator[OutputFile]:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file; name a file for the output")
    output = OutputFile(path, model_hash, settings_hash)
    try:
        yield output
    except InputError as error:
        if copy := output.rescue():
            raise InputError(f"{error}; its rows are saved in {copy}, so give that as --output to go on") from None
        raise
    finally:
        output.close()
