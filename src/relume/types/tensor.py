"""Arrays of token ids, in and out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from relume.types.errors import InputError


def as_array(value: Any) -> NDArray[Any]:
    """A list, a NumPy array or any tensor that keeps its values in `.data`, without a copy where none is needed."""
    try:
        return np.asarray(value if isinstance(value, np.ndarray) else getattr(value, "data", value))
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot read this {type(value).__name__} as an array: {error}") from None


def token_rows(value: Any) -> list[list[int]]:
    """Token ids shaped [length] or [batch, length], as one list a row. Nested lists may differ in length."""
    if isinstance(value, TokenizedInputs):
        ids, mask = np.atleast_2d(value.input_ids.data), np.atleast_2d(value.attention_mask.data)
        if ids.shape != mask.shape:
            raise InputError(f"input_ids has shape {list(ids.shape)} but attention_mask has {list(mask.shape)}")
        value = [row[keep != 0] for row, keep in zip(ids, mask, strict=True)]
    if isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple | np.ndarray):
        return [row for item in value for row in token_rows(item)]
    array = as_array(value)
    if array.ndim not in (1, 2) or (array.size and array.dtype.kind not in "iu"):
        raise InputError(
            f"token ids must be integers, [length] or [batch, length], not {array.dtype} {list(array.shape)}"
        )
    rows: list[list[int]] = np.atleast_2d(array).tolist()
    return rows


class Tensor:
    """A NumPy array under `.data`, as programs written for openvino.Tensor expect."""

    def __init__(self, array: "ArrayLike | Tensor") -> None:
        self.data = as_array(array)

    @property
    def shape(self) -> list[int]:
        return list(self.data.shape)

    @property
    def size(self) -> int:
        return self.data.size

    def get_shape(self) -> list[int]:
        return self.shape

    def get_size(self) -> int:
        return self.size

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.data, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Tensor({self.data!r})"


@dataclass(init=False)
class TokenizedInputs:
    """Both are [batch, length]. Positions where the mask is 0 are padding."""

    input_ids: Tensor
    attention_mask: Tensor

    def __init__(self, input_ids: ArrayLike | Tensor, attention_mask: ArrayLike | Tensor) -> None:
        self.input_ids, self.attention_mask = Tensor(input_ids), Tensor(attention_mask)


Tokens = Sequence[int] | Sequence[Sequence[int]] | NDArray[np.integer] | Tensor | TokenizedInputs
