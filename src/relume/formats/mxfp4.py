"""MXFP4 as safetensors hold it, in `NAME_blocks` and `NAME_scales`. It becomes GGUF's MXFP4, bit for bit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from relume.formats.files import quoted
from relume.formats.rows import Bytes, SourceRows
from relume.formats.tensors import Entry, StoredTensor, TensorType

_CODE_BYTES = 16  # of a block


@dataclass(frozen=True, slots=True)
class _Mxfp4Rows(SourceRows):
    codes: Bytes  # (rows, blocks, 16): byte j has values 2j and 2j + 1
    exponents: Bytes  # (rows, blocks)

    def _read(self, start: int, stop: int) -> Bytes:
        # GGUF's byte j has values j and j + 16. Each half of a block is taken as one word, which is much faster.
        halves = self.codes[start:stop].view(np.uint64)
        first, second = halves[..., 0], halves[..., 1]
        low, high = np.uint64(0x0F0F0F0F0F0F0F0F), np.uint64(0xF0F0F0F0F0F0F0F0)
        even, odd = first & low | second << np.uint64(4) & high, first >> np.uint64(4) & low | second & high
        blocks = np.empty((*first.shape, TensorType.MXFP4.block_bytes), np.uint8)
        blocks[..., 0] = self.exponents[start:stop]
        blocks[..., 1::2] = even[..., None].view(np.uint8)
        blocks[..., 2::2] = odd[..., None].view(np.uint8)
        return blocks.reshape(stop - start, self.type.row_bytes(self.columns))

    def spent(self, start: int, stop: int) -> list[Bytes]:
        first = 0 if stop == self.rows else start
        return [self.codes[first:stop].ravel(), self.exponents[first:stop].ravel()]


def join_mxfp4(entries: dict[str, Entry], settings: Mapping[str, Any]) -> list[StoredTensor]:
    names = [name.removesuffix("_blocks") for name in entries if name.endswith("_blocks")]
    return [_join(name, entries.pop(name + "_blocks"), entries.pop(name + "_scales", None)) for name in names]


def _join(name: str, codes: Entry, scales: Entry | None) -> StoredTensor:
    if scales is None:
        raise codes.unfit(f"has no {quoted(name + '_scales')} beside it")
    if not codes.holds_bytes("U8") or len(codes.shape) < 3 or codes.shape[-1] != _CODE_BYTES:
        raise codes.unfit(f"is {codes.dtype} with shape {codes.shape}, not rows of MXFP4 blocks")
    if not scales.holds_bytes("U8", "F8_E8M0") or scales.shape != codes.shape[:-1]:
        raise scales.unfit(f"is {scales.dtype} with shape {scales.shape}, not U8 with shape {codes.shape[:-1]}")
    *outer, blocks = scales.shape
    rows, columns = math.prod(outer), blocks * TensorType.MXFP4.block_values
    built = _Mxfp4Rows(
        TensorType.MXFP4, rows, columns, codes.data.reshape(rows, blocks, -1), scales.data.reshape(rows, blocks)
    )
    return StoredTensor(name, built.type, (*outer, columns), codes.data, built)
