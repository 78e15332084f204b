"""Keeps a tower's int8 feed-forward quantised when its inner width, such as 4304 or 3420, is not whole blocks.

It gets more inner values, whose weights are all zero, so no result changes.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from relume.formats.exported.integer_rows import Groups, IntegerRows, Integers
from relume.formats.rows import Bytes, SourceRows
from relume.formats.tensors import StoredTensor, TensorType, to_float32

_DOWN = re.compile(r"(visual\..*\.mlp\.)(fc2|linear_fc2|down_proj)\.weight")
_BLOCK = TensorType.Q8_Z64.block_values


@dataclass(frozen=True, slots=True)
class _Padded(SourceRows):
    """Of a matrix with a scale for each row."""

    stored: IntegerRows

    def _read(self, start: int, stop: int) -> Bytes:
        stored, groups = self.stored, self.stored.groups
        first, end = min(start, stored.rows), min(stop, stored.rows)
        zeros, scales = np.zeros(stop - start, np.uint8), np.zeros(stop - start, np.float16)
        zeros[: end - first], scales[: end - first] = groups.zeros_of(first, end), groups.scales[first:end]
        codes = np.repeat(zeros[:, None], self.columns, 1)
        held = groups.codes.unsigned(first * stored.columns, end * stored.columns)
        codes[: end - first, : stored.columns] = held.reshape(-1, stored.columns)
        padded = Groups(Integers(codes.ravel(), 8, False), self.columns, scales, Integers(zeros, 8, False))
        return IntegerRows(self.type, stop - start, self.columns, padded).read()

    def spent(self, start: int, stop: int) -> list[Bytes]:
        return self.stored.spent(min(start, self.stored.rows), min(stop, self.stored.rows))


def widen_feed_forwards(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Those of all layers or of none, since a tower's layers are alike."""
    widened: dict[str, StoredTensor] = {}
    members = defaultdict(list)  # of each feed-forward
    for name in tensors:
        members[name.rpartition("mlp.")[0] + "mlp."].append(name)
    for match in filter(None, map(_DOWN.fullmatch, tensors)):
        inner, down = tensors[match[0]].shape[-1], match[1] + match[2] + "."
        if inner % TensorType.Q8_0.block_values == 0:
            return tensors
        for name in set(members[match[1]]) - {down + "bias"}:
            tensor, axis = tensors[name], int(name == match[0])
            if tensor.shape[axis:][:1] != (inner,) or not (padded := _pad(tensor, axis, -inner % _BLOCK)):
                return tensors
            widened[name] = padded
    return tensors | widened


def _pad(tensor: StoredTensor, axis: int, more: int) -> StoredTensor | None:
    shape, stored = tuple(size + more * (index == axis) for index, size in enumerate(tensor.shape)), tensor.built
    if len(shape) == 1 and not stored:  # a bias
        values = np.pad(to_float32(tensor.data, tensor.type), (0, more))
        return StoredTensor(tensor.name, TensorType.F32, shape, values.view(np.uint8))
    if len(shape) != 2 or not isinstance(stored, IntegerRows):
        return None
    groups = stored.groups
    if (groups.codes.bits, groups.size) != (8, stored.columns) or groups.scales.dtype != np.float16:
        return None
    stored_as = replace(groups, size=shape[1]).best_type(shape[1])
    return replace(tensor, type=stored_as, shape=shape, built=_Padded(stored_as, shape[0], shape[1], stored))
