"""Read a safetensors model, whole or sharded."""

import math
from collections.abc import Sequence
from typing import Any, TypeGuard

from relume.formats.checkpoint import Checkpoint
from relume.formats.files import ModelFile, parse_json_object, quoted
from relume.formats.quantized import join_quantized, without_quantization
from relume.formats.tensors import FLOAT_TYPES, Entry, StoredTensor
from relume.types.errors import ModelError

MAX_HEADER_BYTES = 1 << 23  # room for about 60,000 tensors in one file
MAX_RANK = 8
_MOST_INTEGER_BYTES = 1 << 13


def read_safetensors(shards: Sequence[ModelFile], config: dict[str, Any]) -> Checkpoint:
    entries: dict[str, Entry] = {}
    for file in shards:
        _add_shard(entries, file)
    joined = {tensor.name: tensor for tensor in join_quantized(entries, config)}
    checkpoint = Checkpoint("safetensors", without_quantization(config), joined)
    for name, entry in entries.items():
        if name in joined:
            raise ModelError(f"The model has tensor {quoted(name)} both whole and quantised; download it again")
        if entry.dtype in FLOAT_TYPES and entry.data.size:
            checkpoint.tensors[name] = StoredTensor(name, FLOAT_TYPES[entry.dtype], entry.shape, entry.data)
        else:
            checkpoint.other_tensors[name] = entry.dtype
        if entry.dtype == "I64" and entry.data.size <= _MOST_INTEGER_BYTES and entry.data.size % 8 == 0:
            checkpoint.integers[name] = tuple(entry.data.view("<i8").tolist())
    return checkpoint


def _add_shard(entries: dict[str, Entry], file: ModelFile) -> None:
    header, data_start = _read_header(file)
    spans = []
    for name, listed in header.items():
        if name in entries:
            raise file.damaged(f"tensor {quoted(name)} is also in another shard")
        dtype, shape, start, size = _read_entry(file, name, listed)
        entries[name] = Entry(name, dtype, shape, file.view(name, data_start + start, size))
        spans.append((start, size, name))
        if dtype in FLOAT_TYPES and size != FLOAT_TYPES[dtype].row_bytes(math.prod(shape)):
            raise file.damaged(f"tensor {quoted(name)} has {size:,} bytes, which is not {dtype} with shape {shape}")
    file.refuse_overlaps(spans)


def _read_header(file: ModelFile) -> tuple[dict[str, Any], int]:
    file.refuse_failed_download()
    if len(file.content) <= 8:
        raise file.cut_off("its header", 10)
    if file.content[8:9] != b"{":
        raise file.damaged("it does not start as a safetensors file does")
    end = 8 + int.from_bytes(file.content[:8], "little")
    if end > len(file.content):
        raise file.cut_off("its header", end)
    if end > MAX_HEADER_BYTES:
        raise file.damaged(f"its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
    entries = parse_json_object(file.content[8:end].decode("utf-8", "replace"), f"the header of {file.name}")
    entries.pop("__metadata__", None)
    return entries, end


def _read_entry(file: ModelFile, name: str, entry: object) -> tuple[str, tuple[int, ...], int, int]:
    """A tensor's type and shape, and the start and size of its bytes."""
    match entry:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [start, end]} if (
            dtype.isidentifier() and _are_sizes(shape) and _are_sizes([start, end]) and start <= end
        ):
            return dtype, tuple(shape), start, end - start
    raise file.damaged(f"tensor {quoted(name)} has no valid dtype, shape and offsets")


def _are_sizes(values: object) -> TypeGuard[list[int]]:
    return (
        isinstance(values, list)
        and len(values) <= MAX_RANK
        and all(type(value) is int and 0 <= value < 1 << 64 for value in values)
    )
