"""Weights that are integers, with a scale and a zero point for each group, as rows of a type that loses nothing."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from relume.formats.rows import Bytes, SourceRows
from relume.formats.tensors import TensorType

_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


@dataclass(frozen=True, slots=True)
class Integers:
    """Values of 4 or 8 bits. Of two in a byte, the first is the low nibble."""

    data: Bytes
    bits: int
    signed: bool

    @property
    def offset(self) -> int:
        """What is added to a value to make it unsigned."""
        return 1 << self.bits - 1 if self.signed else 0

    def packed(self, start: int, stop: int) -> Bytes:
        """The bytes that hold these values, made unsigned."""
        data = self.data[start * self.bits // 8 : -(-stop * self.bits // 8)]
        return data ^ np.uint8(0x88 if self.bits == 4 else 0x80) if self.signed else data

    def unsigned(self, start: int, stop: int) -> Bytes:
        """A byte for each value."""
        data = self.packed(start, stop)
        return data if self.bits == 8 else np.stack([data & 15, data >> 4], 1).ravel()[start % 2 :][: stop - start]


@dataclass(frozen=True, slots=True)
class Groups:
    """weight = scale * (code - zero), where each `size` consecutive codes share a scale and a zero."""

    codes: Integers
    size: int
    scales: NDArray[np.float16] | NDArray[np.float32]
    zeros: Integers | int  # the latter for all groups, and made unsigned as the codes are

    def zeros_of(self, start: int, stop: int) -> Bytes:
        zeros = self.zeros
        return np.full(stop - start, zeros, np.uint8) if isinstance(zeros, int) else zeros.unsigned(start, stop)

    def best_type(self, columns: int) -> TensorType:
        """The smallest that holds every weight exactly."""
        span = math.gcd(self.size, columns) if self.scales.dtype == np.float16 else 1
        symmetric = self.zeros == 1 << self.codes.bits - 1
        if self.codes.bits == 4:
            for_32 = TensorType.Q4_0 if symmetric else TensorType.Q5_0
            choices = [TensorType.Q4_Z128, TensorType.Q4_Z64, for_32, TensorType.Q4_Z16]
        else:
            choices = [TensorType.Q8_0 if symmetric else TensorType.Q8_Z64]
        return next((each for each in choices if span % each.block_values == 0), TensorType.F32)


@dataclass(frozen=True, slots=True)
class IntegerRows(SourceRows):
    groups: Groups

    @classmethod
    def of(cls, groups: Groups, shape: tuple[int, ...], floats: bool = False) -> "IntegerRows":
        stored_as = TensorType.F32 if floats else groups.best_type(shape[-1])
        return cls(stored_as, math.prod(shape[:-1]), shape[-1], groups)

    @property
    def expanded(self) -> bool:
        return self.type.is_float

    def _read(self, start: int, stop: int) -> Bytes:
        first, end, groups = start * self.columns, stop * self.columns, self.groups
        first_group, end_group = first // groups.size, -(-end // groups.size)
        owners = np.arange(first, end, self.type.block_values) // groups.size - first_group  # each block's group
        scales, zeros = groups.scales[first_group:end_group][owners], groups.zeros_of(first_group, end_group)[owners]
        if self.type is TensorType.F32:
            values = (groups.codes.unsigned(first, end).astype(np.float32) - zeros) * scales
            return values.view(np.uint8).reshape(stop - start, -1)
        fields = [scales.view(np.uint8), *self._fields(first, end, zeros)]
        return np.hstack([field.reshape(len(scales), -1) for field in fields]).reshape(stop - start, -1)

    def _fields(self, first: int, end: int, zeros: Bytes) -> list[Bytes]:
        """What follows the scale in each block."""
        codes = self.groups.codes
        match self.type:
            case TensorType.Q8_0:
                return [codes.packed(first, end) ^ np.uint8(128)]
            case TensorType.Q8_Z64:
                return [zeros, codes.packed(first, end)]
            case TensorType.Q4_0:
                return [_halves_together(codes.packed(first, end))]
            case TensorType.Q4_Z16:
                halves = codes.unsigned(first, end).reshape(-1, 2, 8)
                return [zeros, (halves[:, 0] | halves[:, 1] << 4).view(np.uint8)]
            case TensorType.Q5_0:
                wide = codes.unsigned(first, end).reshape(-1, 32) + (16 - zeros[:, None])
                nibbles = (wide[:, :16] & 15 | wide[:, 16:] << 4).view(np.uint8)
                return [np.packbits(wide >> 4, bitorder="little"), nibbles]
        return [zeros, _halves_together(codes.packed(first, end))]

    def spent(self, start: int, stop: int) -> list[Bytes]:
        codes = self.groups.codes
        if stop == self.rows:  # all of it, because reading a page maps its neighbours again
            return [codes.data, self.groups.scales.view(np.uint8)]
        return [codes.data[start * self.columns * codes.bits // 8 : stop * self.columns * codes.bits // 8]]


@dataclass(frozen=True, slots=True)
class TransposedIntegerRows(SourceRows):
    groups: Groups  # whose codes, scales and zeros are all stored transposed

    def _read(self, start: int, stop: int) -> Bytes:
        groups, count = self.groups, len(self.groups.scales)

        def turned(integers: Integers, length: int) -> Integers:
            values = integers.unsigned(0, length).reshape(-1, self.rows)[:, start:stop].T.ravel()
            if integers.bits == 4:
                values = np.pad(values, (0, len(values) % 2))
                values = (values[0::2] | values[1::2] << 4).view(np.uint8)
            return Integers(values, integers.bits, signed=False)

        zeros = groups.zeros if isinstance(groups.zeros, int) else turned(groups.zeros, count)
        scales = groups.scales.reshape(-1, self.rows)[:, start:stop].T.ravel()
        own = Groups(turned(groups.codes, self.rows * self.columns), groups.size, scales, zeros)
        return IntegerRows(self.type, stop - start, self.columns, own).read()

    def spent(self, start: int, stop: int) -> list[Bytes]:
        return [self.groups.codes.data, self.groups.scales.view(np.uint8)] if stop == self.rows else []


def _halves_together(pairs: Bytes) -> Bytes:
    """From bytes that hold neighbouring columns, to GGUF's, which hold columns i and i + 16 of 32."""
    words = pairs.view("<u8")
    front, back = words[0::2], words[1::2]
    result = np.empty(len(pairs), np.uint8)
    result[0::2] = (front & _LOW_NIBBLES | (back & _LOW_NIBBLES) << 4).view(np.uint8)
    result[1::2] = (front >> 4 & _LOW_NIBBLES | back & ~_LOW_NIBBLES).view(np.uint8)
    return result
