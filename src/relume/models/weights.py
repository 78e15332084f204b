"""Takes tensors from a checkpoint, checking each against the shape that the kernels will assume."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from relume.formats.checkpoint import Checkpoint
from relume.formats.rows import SourceRows, StoredRows, rows_of
from relume.formats.tensors import StoredTensor, TensorType, to_float32
from relume.types.errors import ModelError

_ADVICE = "check that the config belongs to these weights, or download the model again"


class Weights:
    """The tensors not yet taken, and the `matrices` and `vectors` that a plan makes of the others."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._left = dict(checkpoint.tensors)
        self._unusable = dict(checkpoint.other_tensors)
        self._integers = checkpoint.integers
        self.exported = checkpoint.kind == "openvino"  # if so, norms have their offset, and no matrix is transposed
        self.matrices: dict[str, list[SourceRows]] = {}
        self.vectors: dict[str, NDArray[np.float32]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def has_under(self, *prefixes: str) -> bool:
        return any(name.startswith(prefixes) for name in self._left)

    def rename(self, old_prefix: str, new_prefix: str) -> None:
        """Make the tensors under one prefix answer to another."""
        moved = {name: self._left.pop(name) for name in list(self._left) if name.startswith(old_prefix)}
        for name, tensor in moved.items():
            new_name = new_prefix + name.removeprefix(old_prefix)
            if self._left.setdefault(new_name, tensor) is not tensor:
                raise ModelError(f"The model has both {name!r} and {new_name!r}; {_ADVICE}.")

    def rename_endings(self, endings: dict[str, str]) -> None:
        """As `rename`, for each old and new ending."""
        for old, new in endings.items():
            for name in [name for name in self._left if name.endswith(old)]:
                self.rename(name, name.removesuffix(old) + new)

    def discard(self, *suffixes: str) -> None:
        """Drop tensors that are not weights, such as a saved attention mask."""
        self._left = {name: tensor for name, tensor in self._left.items() if not name.endswith(suffixes)}
        self._unusable = {name: kind for name, kind in self._unusable.items() if not name.endswith(suffixes)}

    def discard_under(self, *prefixes: str) -> None:
        """Drop the weights of modules that are never run."""
        self._left = {name: tensor for name, tensor in self._left.items() if not name.startswith(prefixes)}

    def squeeze(self, name: str) -> None:
        """Drop a tensor's dimensions of one."""
        tensor = self._find(name)
        self._left[name] = replace(tensor, shape=tuple(size for size in tensor.shape if size != 1))

    def unfold(self, name: str, second: int) -> None:
        """Part a tensor's first dimension into two, of which the second has this size."""
        tensor = self._find(name)
        if tensor.shape and tensor.shape[0] % second == 0:
            self._left[name] = replace(tensor, shape=(tensor.shape[0] // second, second, *tensor.shape[1:]))

    def height(self, name: str, most: int, axis: int = 0) -> int:
        """A dimension, by default the first, of a tensor whose size no key gives."""
        tensor = self._find(name)
        if not -len(tensor.shape) <= axis < len(tensor.shape) or not 1 <= tensor.shape[axis] <= most:
            raise ModelError(f"Tensor {tensor.name!r} has shape {tensor.shape}, not 1 to {most} rows; {_ADVICE}.")
        return tensor.shape[axis]

    def rank(self, name: str) -> int:
        return len(self._find(name).shape)

    def type_of(self, name: str) -> TensorType:
        """The type of the rows that taking a tensor would give."""
        return self._find(name).type

    def name_in_file(self, name: str) -> str:
        return self._find(name).name

    def take_integers(self, ending: str) -> tuple[int, ...]:
        """The short list of I64 values whose name ends so."""
        found = [values for name, values in self._integers.items() if name.endswith("." + ending)]
        if len(found) != 1:
            raise ModelError(f"The model lacks tensor {ending!r}, as a list of I64 values; {_ADVICE}.")
        self.discard("." + ending)
        return found[0]

    def take(self, name: str, *shape: int, floats: bool = False) -> StoredTensor:
        """A tensor with all of its bytes, which are in memory if they have to be built."""
        tensor = self._take(name, shape, floats)
        return replace(tensor, data=tensor.built.read().ravel(), built=None) if tensor.built else tensor

    def take_rows(self, name: str, *shape: int) -> SourceRows:
        """A matrix, or a stack of matrices as one: the last dimension is the columns."""
        return rows_of(self._take(name, shape, floats=False))

    def take_flattened(self, name: str, rows: int, *shape: int) -> SourceRows:
        """A float tensor of any `shape` as a matrix of `rows` rows."""
        tensor = self.take(name, *shape, floats=True)
        return StoredRows(tensor.type, rows, math.prod(shape) // rows, tensor.data)

    def take_transposed(self, name: str, *shape: int) -> SourceRows:
        """As `take_rows`, of floats that are stored with the last two dimensions swapped."""
        *stack, rows, columns = shape
        return rows_of(self._take(name, (*stack, columns, rows), floats=True)).transposed(math.prod(stack))

    def take_values(self, name: str, *shape: int) -> NDArray[np.float32]:
        """A small float tensor, copied out of the file."""
        tensor = self.take(name, *shape, floats=True)
        return to_float32(tensor.data, tensor.type).reshape(shape)

    def finish(self) -> None:
        """An ignored tensor would be a silently wrong model."""
        self._refuse_unusable()
        if self._left:
            first, *others = self._left.values()
            more = f" and {len(others)} more" if others else ""
            raise ModelError(
                f"The model has tensor {first.name!r:.100}{more}, which its architecture has no use for; "
                "it may be a variant that Relume does not support, or have another model's config."
            )

    def _take(self, name: str, shape: tuple[int, ...], floats: bool) -> StoredTensor:
        tensor = self._find(name)
        if tensor.shape != shape:
            raise ModelError(f"Tensor {tensor.name!r} has shape {tensor.shape}, not the config's {shape}; {_ADVICE}.")
        if floats and not tensor.type.is_float:
            raise ModelError(f"Tensor {tensor.name!r} is {tensor.type.name}, but must be F32, F16 or BF16; {_ADVICE}.")
        size = tensor.type.row_bytes(math.prod(shape))
        whole = tensor.built.columns == shape[-1] if tensor.built else tensor.data.size == size
        if shape[-1] % tensor.type.block_values or not whole:
            raise ModelError(f"Tensor {tensor.name!r} is not whole rows of {tensor.type.name} blocks; {_ADVICE}.")
        return self._left.pop(name)

    def _find(self, name: str) -> StoredTensor:
        if name not in self._left:
            self._refuse_unusable()  # the likelier cause
            raise ModelError(f"The model lacks tensor {name!r}; {_ADVICE}.")
        return self._left[name]

    def _refuse_unusable(self) -> None:
        if self._unusable:
            name, kind = next(iter(self._unusable.items()))
            raise ModelError(
                f"Tensor {name!r:.100} has type {kind!r:.20}; use the model in F32, F16 or BF16, or as GGUF."
            )
