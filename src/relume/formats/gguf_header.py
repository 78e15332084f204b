"""Parse the header of one GGUF file. No count in it is believed before it is checked against the file's size."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from relume.formats.files import ModelFile, quoted
from relume.types.errors import ModelError

# Far above any published model: the largest vocabularies, with scores, types and merges, are 1.3 million values.
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 16
MAX_ARRAY_VALUES = 1 << 22  # over all of a file's arrays
MAX_HEADER_BYTES = 1 << 27
MAX_NESTING = 4
MAX_RANK = 4

_SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_INNER_ARRAY_COST = 64  # in values: parsing one takes about that much longer
_read_length = struct.Struct("<Q").unpack_from


class StringArray(Sequence[str]):
    """An array of strings that is decoded when first read, which most uses of a header never do."""

    def __init__(self, file: ModelFile, start: int, end: int, count: int) -> None:
        self._file, self._start, self._end, self._count = file, start, end, count

    @cached_property
    def _strings(self) -> list[str]:
        data, position, strings = self._file.content[self._start : self._end], 0, []
        for _ in range(self._count):
            start = position + 8
            position = start + _read_length(data, position)[0]
            strings.append(data[start:position].decode("utf-8", "replace"))
        return strings

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._strings[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._strings)

    def __repr__(self) -> str:
        return f"<{self._count} strings>"


@dataclass(frozen=True, slots=True)
class TensorRecord:
    """`shape` is in NumPy's order; `offset` counts from the data section."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


@dataclass(frozen=True, slots=True)
class Header:
    """In `metadata`, an array of strings is a `StringArray` and any other array is a list."""

    metadata: dict[str, Any]
    records: list[TensorRecord]
    end: int


def read_header(file: ModelFile) -> Header:
    _check_magic(file)
    cursor = _Cursor(file, position=4)
    _check_version(file, cursor.number("I"))
    tensor_count = cursor.count("tensors", MAX_TENSORS, least_bytes=24)
    metadata = {}
    for _ in range(cursor.count("keys", MAX_KEYS, least_bytes=13)):
        key = cursor.string()
        if key in metadata:
            raise file.damaged(f"key {quoted(key)} appears twice")
        metadata[key] = cursor.value(cursor.number("I"))
    records = [cursor.tensor_record() for _ in range(tensor_count)]
    return Header(metadata, records, cursor.position)


def _check_magic(file: ModelFile) -> None:
    start = file.content[:16]
    if start and b"GGUF".startswith(start[:4]):
        return
    file.refuse_failed_download()
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        raise ModelError(f"{file.name} is in the GGML format that GGUF replaced; download a GGUF of the model")
    if start.startswith((b"PK\x03\x04", b"\x80\x02")):
        raise ModelError(f"{file.name} is a PyTorch pickle or an archive; use the model's safetensors or a GGUF of it")
    if b"{" in (start[:1], start[8:9]):
        raise ModelError(f"{file.name} is not a GGUF file; if it is part of a Hugging Face model, give its folder")
    raise ModelError(f"{file.name} is not a GGUF file (it starts with {start[:4]!r}); give a GGUF or a model's folder")


def _check_version(file: ModelFile, version: int) -> None:
    if version and version & 0xFFFF == 0:
        raise ModelError(f"{file.name} is a big-endian GGUF file; use the model's little-endian file")
    if version not in (2, 3):
        raise ModelError(f"{file.name} is GGUF version {version}, not 2 or 3; download or convert the model again")


class _Cursor:
    def __init__(self, file: ModelFile, position: int) -> None:
        self.file = file
        self.position = position
        self.values_left = MAX_ARRAY_VALUES

    def skip(self, size: int) -> int:
        """Step over `size` bytes and return where they start."""
        start, self.position = self.position, self.position + size
        if self.position > len(self.file.content):
            raise self.file.cut_off("its header", self.position)
        if self.position > MAX_HEADER_BYTES:
            raise self.file.damaged(f"its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
        return start

    def number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.file.content, self.skip(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, limit: int, least_bytes: int) -> int:
        count: int = self.number("Q")
        if (end := self.position + count * least_bytes) > len(self.file.content):
            raise self.file.cut_off(f"a header with {count:,} {what}", end)
        if count > limit:
            raise self.file.damaged(f"its header has {count:,} {what}, over the limit of {limit:,}")
        return count

    def string(self) -> str:
        start = self.skip(self.number("Q"))
        return self.file.content[start : self.position].decode("utf-8", "replace")

    def value(self, type_id: int) -> Any:
        if type_id == _STRING:
            return self.string()
        if type_id == _ARRAY:
            return self.array(depth=1)
        return self.number(self.scalar_code(type_id))

    def scalar_code(self, type_id: int) -> str:
        if type_id not in _SCALAR_CODES:
            raise self.file.damaged(f"its header has a value of unknown type {type_id}")
        return _SCALAR_CODES[type_id]

    def array(self, depth: int) -> Sequence[Any]:
        if depth > MAX_NESTING:
            raise self.file.damaged(f"its header nests arrays more than {MAX_NESTING} deep")
        type_id = self.number("I")
        cost = _INNER_ARRAY_COST if type_id == _ARRAY else 1
        count = self.count("array values", self.values_left // cost, least_bytes=1)
        self.values_left -= count * cost
        if type_id == _STRING:
            return self.string_array(count)
        if type_id == _ARRAY:
            return [self.array(depth + 1) for _ in range(count)]
        dtype = np.dtype(f"<{self.scalar_code(type_id)}")
        values: list[Any] = np.frombuffer(self.file.content, dtype, count, self.skip(count * dtype.itemsize)).tolist()
        return values

    def string_array(self, count: int) -> StringArray:
        content, end = self.file.content, self.position
        try:
            for _ in range(count):
                end += 8 + _read_length(content, end)[0]
        except (struct.error, OverflowError):
            raise self.file.cut_off("its header", end + 8) from None
        return StringArray(self.file, self.skip(end - self.position), end, count)

    def tensor_record(self) -> TensorRecord:
        name, rank = self.string(), self.number("I")
        if rank > MAX_RANK:
            raise self.file.damaged(f"tensor {quoted(name)} has {rank} dimensions")
        fastest_first = [self.number("Q") for _ in range(rank)]
        return TensorRecord(name, tuple(reversed(fastest_first)), self.number("I"), self.number("Q"))
