"""Read a GGUF model, whole or split into shards."""

import math
from collections.abc import Iterator, Sequence

from relume.formats.checkpoint import Checkpoint
from relume.formats.files import ModelFile, quoted
from relume.formats.gguf_header import Header, read_header
from relume.formats.gguf_types import tensor_type
from relume.formats.tensors import StoredTensor
from relume.types.errors import ModelError


def read_gguf(shards: Sequence[ModelFile]) -> Checkpoint:
    """`shards` are all of the model's files, in order. Only the first holds its metadata."""
    headers = [read_header(file) for file in shards]
    tensors: dict[str, StoredTensor] = {}
    for index, (file, header) in enumerate(zip(shards, headers, strict=True)):
        _check_place(file, header, index, len(shards))
        for tensor in _read_tensors(file, header):
            if tensor.name in tensors:
                raise file.damaged(f"tensor {quoted(tensor.name)} appears twice")
            tensors[tensor.name] = tensor
    metadata = headers[0].metadata
    if len(shards) > 1 and (expected := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ModelError(
            f"the shards of {shards[0].name} hold {len(tensors)} tensors, not {quoted(expected)}; "
            "download them all again from one place"
        )
    return Checkpoint("gguf", metadata, tensors)


def _integer(file: ModelFile, header: Header, key: str, default: int) -> int:
    value = header.metadata.get(key, default)
    if type(value) is not int or value < 0:
        raise file.damaged(f"{key} is {quoted(value)}")
    return value


def _check_place(file: ModelFile, header: Header, index: int, total: int) -> None:
    number, count = _integer(file, header, "split.no", 0), _integer(file, header, "split.count", 1) or 1
    if total == 1 and count > 1:
        raise ModelError(
            f"{file.name} is shard {number + 1} of {count} of a split model; keep the shards, unjoined, in one folder "
            f"under their original names (NAME-00001-of-{count:05}.gguf and so on)"
        )
    if (number, count) != (index, total):
        raise ModelError(
            f"{file.name} is named as shard {index + 1} of {total} but holds shard {number + 1} of {count}; "
            "download the shards again"
        )


def _read_tensors(file: ModelFile, header: Header) -> Iterator[StoredTensor]:
    alignment = _integer(file, header, "general.alignment", 32)
    if alignment == 0:
        raise file.damaged("general.alignment is 0")
    data_start = header.end + -header.end % alignment
    # All types first: one that is refused explains more than a size that seems wrong beside it.
    types = [tensor_type(file, record) for record in header.records]
    spans = []
    for record, stored_as in zip(header.records, types, strict=True):
        columns = record.shape[-1] if record.shape else 1
        if 0 in record.shape or columns % stored_as.block_values:
            raise file.damaged(f"tensor {quoted(record.name)} cannot be {stored_as.name} with shape {record.shape}")
        if record.offset % alignment:
            raise file.damaged(f"tensor {quoted(record.name)} is not aligned to {alignment} bytes")
        start, size = data_start + record.offset, stored_as.row_bytes(math.prod(record.shape))
        spans.append((start, size, record.name))
        yield StoredTensor(record.name, stored_as, record.shape, file.view(record.name, start, size))
    file.refuse_overlaps(spans)
