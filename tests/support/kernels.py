"""Weights in every tensor type, with the `gguf` package's reading of them."""

import gguf
import numpy as np

from relume.backends.backend import PackedRows
from relume.backends.ops import Batch, LayerCache
from relume.formats.tensors import GGUF_TYPES, TensorType

# Where a block's F16 factors are. All else in it may be any bits.
FACTOR_OFFSETS = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q8_0": [0],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ1_S": [0],
    "IQ1_M": [],
    "IQ2_XXS": [0],
    "IQ2_XS": [0],
    "IQ2_S": [0],
    "IQ3_XXS": [0],
    "IQ3_S": [0],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    "MXFP4": [],
    "Q4_Z16": [0],
    "Q4_Z64": [0],
    "Q4_Z128": [0],
    "Q8_Z64": [0],
}


def random_rows(rng, stored_as, rows, columns, fill=None):
    """Stored bytes and their values. With `fill`, a row repeats one of those bytes, and its F16 factors are +-1."""
    if stored_as.is_float:
        kind = gguf.GGMLQuantizationType[stored_as.name]
        data = gguf.quantize(rng.standard_normal((rows, columns), np.float32), kind).view(np.uint8)
        return data, gguf.dequantize(data, kind)
    blocks = rng.integers(0, 256, (rows, columns // stored_as.block_values, stored_as.block_bytes), np.uint8)
    if fill is not None:
        blocks[:] = np.resize(np.array(fill, np.uint8), rows)[:, None, None]

    def random_factors():
        factors = rng.standard_normal((*blocks.shape[:2], 1)) * 10.0 ** rng.integers(-6, -1, (rows, 1, 1))
        return (factors if fill is None else np.sign(factors)).astype(np.float16)

    for offset in FACTOR_OFFSETS[stored_as.name]:
        blocks[..., offset : offset + 2] = random_factors().view(np.uint8)
    if stored_as is TensorType.IQ1_M:  # whose factor is the top nibbles of its last four pairs of bytes
        nibbles = random_factors().view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
    if stored_as is TensorType.MXFP4:
        blocks[..., 0] = rng.integers(118, 128, blocks.shape[:2])
    if stored_as.name.startswith("Q4_Z"):  # zero points as far from a filled row's codes as they can be
        blocks[..., 2] = ~blocks[..., 2] & 15
    data = blocks.reshape(rows, -1)
    if stored_as not in GGUF_TYPES:
        return data, values_with_zero_points(data, stored_as)
    return data, gguf.dequantize(data, gguf.GGMLQuantizationType[stored_as.name])


def values_with_zero_points(data, stored_as):
    """The values of our own types, which `gguf` lacks."""
    blocks = data.reshape(len(data), -1, stored_as.block_bytes)
    codes = blocks[..., 3:]
    if stored_as is not TensorType.Q8_Z64:
        runs = codes.reshape(*blocks.shape[:2], -1, min(16, codes.shape[-1]))
        codes = np.concatenate([runs & 15, runs >> 4], -1).reshape(*blocks.shape[:2], -1)
    return ((codes.astype(np.float32) - blocks[..., 2:3]) * blocks[..., :2].view(np.float16)).reshape(len(data), -1)


def pack_matrix(backend, *parts):
    """A matrix of (type, stored bytes) parts that lie end to end."""
    shapes = [(kind, len(data), data.shape[1] // kind.block_bytes * kind.block_values) for kind, data in parts]
    ends = np.cumsum([backend.packed_size(*shape) for shape in shapes])
    pieces = np.split(np.empty(ends[-1], np.uint8), ends[:-1])
    for (kind, data), piece in zip(parts, pieces, strict=True):
        backend.pack(kind, data, piece)
    return backend.matrix([PackedRows(*shape, piece) for shape, piece in zip(shapes, pieces, strict=True)])


def replayed(backend, forward, *inputs):
    """The result through a graph with room to spare, which must be the same bits as op by op."""
    largest = [np.empty((len(array) + 3, *array.shape[1:]), array.dtype) for array in inputs]
    result = backend.capture(forward, largest).replay(inputs).copy()
    np.testing.assert_array_equal(result, backend.run(forward, inputs))
    return result


def integers(*values):
    return np.array(values, np.int32)


def store_and_attend(ops, qkv, attention, cache, layer, indices, last_visible, logit_rows, table_starts, table):
    batch = Batch(indices, indices, indices, last_visible, logit_rows, table_starts, [table])
    ops.store_kv(*qkv[1:], batch, LayerCache(cache, layer, table))
    return ops.attend(qkv[0], attention, batch, LayerCache(cache, layer, table))


def mixture(ops, x, router_logits, stacks, activation, used, renormalise):
    """Gated experts, whose `stacks` are gate, up and down."""
    (gate, up, down), (choices, weights) = stacks, ops.route(router_logits, used, renormalise)
    inner = ops.activate(ops.routed_linear(x, gate, choices), activation, ops.routed_linear(x, up, choices))
    return ops.mix(ops.routed_linear(inner, down, choices), weights)
