"""Tensors as model files store them."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from relume.formats.files import quoted
from relume.types.errors import ModelError

if TYPE_CHECKING:
    from relume.formats.rows import SourceRows


class TensorType(Enum):
    """A storage type that Relume runs: its GGUF id, and the values and bytes in one block."""

    F32 = (0, 1, 4)
    F16 = (1, 1, 2)
    BF16 = (30, 1, 2)
    Q4_0 = (2, 32, 18)
    Q4_1 = (3, 32, 20)
    Q5_0 = (6, 32, 22)
    Q5_1 = (7, 32, 24)
    Q8_0 = (8, 32, 34)
    Q2_K = (10, 256, 84)
    Q3_K = (11, 256, 110)
    Q4_K = (12, 256, 144)
    Q5_K = (13, 256, 176)
    Q6_K = (14, 256, 210)
    IQ1_S = (19, 256, 50)
    IQ1_M = (29, 256, 56)
    IQ2_XXS = (16, 256, 66)
    IQ2_XS = (17, 256, 74)
    IQ2_S = (22, 256, 82)
    IQ3_XXS = (18, 256, 98)
    IQ3_S = (21, 256, 110)
    IQ4_NL = (20, 32, 18)
    IQ4_XS = (23, 256, 136)
    MXFP4 = (39, 32, 17)
    # Our own, for exported models. A block is an F16 scale, a byte for the code that means zero, and unsigned codes.
    # Nibbles are in Q4_0's order in each 32 columns, but Q4_Z16's byte i holds columns i and i + 8.
    Q4_Z64 = (-1, 64, 35)
    Q4_Z128 = (-2, 128, 67)
    Q8_Z64 = (-3, 64, 67)
    Q4_Z16 = (-4, 16, 11)

    def __init__(self, gguf_id: int, block_values: int, block_bytes: int) -> None:
        self.gguf_id = gguf_id
        self.block_values = block_values
        self.block_bytes = block_bytes

    @property
    def is_float(self) -> bool:
        return self.block_values == 1

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_values * self.block_bytes


FLOAT_TYPES = {kind.name: kind for kind in TensorType if kind.is_float}
GGUF_TYPES = [kind for kind in TensorType if kind.gguf_id >= 0]
INPUT_SCALE = "input_factors"  # in place of "weight", names a vector by which a matrix's inputs are multiplied first


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor in a file. `shape` is in NumPy's order; `data` is a flat view of the file's bytes.

    If the file keeps codes and scales apart, `data` is just the codes, and `built` makes rows of `type` from both.
    """

    name: str
    type: TensorType
    shape: tuple[int, ...]
    data: NDArray[np.uint8]
    built: "SourceRows | None" = None


@dataclass(frozen=True, slots=True)
class Entry:
    """What a safetensors file lists under one name, of any type."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8]

    def holds_bytes(self, *dtypes: str) -> bool:
        """Whether it has some values, each of which is a byte of one of these types."""
        return self.dtype in dtypes and 0 < self.data.size == math.prod(self.shape)

    def unfit(self, fault: str) -> ModelError:
        return ModelError(
            f"Tensor {quoted(self.name)} {fault}; check that config.json belongs to these weights, "
            "or download the model again"
        )


def to_float32(data: NDArray[np.uint8], stored_as: TensorType) -> NDArray[np.float32]:
    """Widen the bytes of a float type. The last axis must be contiguous."""
    if stored_as is TensorType.BF16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view({TensorType.F32: np.float32, TensorType.F16: np.float16}[stored_as]).astype(np.float32)
