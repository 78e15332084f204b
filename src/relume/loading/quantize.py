"""Float rows to blocks. Those of Q8_0 and Q4_0 are the same bits as llama.cpp's reference quantisers give."""

import numpy as np
from numpy.typing import NDArray

from relume.formats.tensors import TensorType
from relume.loading.k_quants import fit_blocks

Floats = NDArray[np.float32]


def quantize(values: Floats, target: TensorType) -> NDArray[np.uint8]:
    """Quantise rows of whole blocks."""
    encode = {TensorType.Q8_0: _encode_q8_0, TensorType.Q4_0: _encode_q4_0}.get(target)
    if encode is None:
        return fit_blocks(values, target).reshape(len(values), -1)
    # Blocks too faint for F16 overflow the inverse of their scale. The scale is stored as 0, so their codes are moot.
    with np.errstate(over="ignore", invalid="ignore"):
        scales, codes = encode(values.reshape(-1, target.block_values))
        return np.hstack([scales.astype(np.float16).view(np.uint8), codes]).reshape(len(values), -1)


def _encode_q8_0(blocks: Floats) -> tuple[Floats, NDArray[np.uint8]]:
    scales = np.abs(_extremes(blocks) / np.float32(127), dtype=np.float32)
    scaled = blocks * _inverse(scales)
    # Halves round away from zero. Adding 0.5 itself would also carry the float just below 0.5 up to 1.
    scaled += np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), scaled)
    return scales, scaled.astype(np.int8).view(np.uint8)


def _encode_q4_0(blocks: Floats) -> tuple[Floats, NDArray[np.uint8]]:
    scales = _extremes(blocks) / np.float32(-8)
    scaled = blocks * _inverse(scales)
    scaled += np.float32(8.5)
    codes = np.minimum(scaled.astype(np.uint8), 15)
    return scales, codes[:, :16] | (codes[:, 16:] << 4)


def _extremes(blocks: Floats) -> Floats:
    """Each block's first value of the largest magnitude."""
    # The bits of magnitudes sort as the magnitudes do, and NumPy searches short rows of integers much faster.
    magnitudes = blocks.view(np.int32) & np.int32(0x7FFFFFFF)
    return np.take_along_axis(blocks, magnitudes.argmax(axis=1, keepdims=True), axis=1)


def _inverse(scales: Floats) -> Floats:
    inverse: Floats = np.divide(np.float32(1), scales, out=np.zeros_like(scales), where=scales != 0)
    return inverse
