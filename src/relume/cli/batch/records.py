"""One line of a batch's output file.

docs/batch.md specifies the format. Files outlive releases: keys may be added, but those that are
here, and how the hashes are computed, stay as they are for version 1.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash

from relume.cli.batch.reading import InputRow

VERSION = 1
OPENING = b'{"relume_batch":'  # of every line
Record = dict[str, Any]


@dataclass(frozen=True)
class RowResult:
    text: str | None = None
    finish_reason: str | None = None  # "stop" or "length"
    prompt_tokens: int = 0
    generated_tokens: int = 0
    error: str | None = None


def make_record(row: InputRow, answer: RowResult, hashes: Mapping[str, str]) -> Record:
    opening = {"relume_batch": VERSION, "row": row.number, "id": row.id}
    record = {**opening, **asdict(answer), "input_hash": hash_input(row), **hashes}
    if answer.error is None and (pictures := _hash_pictures(row)):
        record["pictures_hash"] = pictures
    return record


def as_line(record: Record) -> bytes:
    line = json.dumps(record, ensure_ascii=False, separators=(",", ":")) + "\n"
    return line.encode(errors="backslashreplace")  # half an emoji in an id stays a JSON escape


def has_failed(record: Record) -> bool:
    return record.get("error") is not None


def is_cut_off(record: Record) -> bool:
    return record.get("finish_reason") == "length"


def has_other_pictures(record: Record, row: InputRow) -> bool:
    return bool(pictures := record.get("pictures_hash")) and _hash_pictures(row) not in (pictures, None)


def _compact(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def hash_json(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(_compact(value))


def hash_input(row: InputRow) -> str:
    return hash_json([row.id, row.prompt, *row.images])


def hashes_with_numbers(row: InputRow, numbers: Iterable[int]) -> Iterator[str]:
    """What `hash_input` would give with each number as the row's id, without encoding the prompt each time."""
    rest = _compact([row.prompt, *row.images]).removeprefix(b"[")
    return (xxhash.xxh3_64_hexdigest(b"[%d,%b" % (number, rest)) for number in numbers)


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
