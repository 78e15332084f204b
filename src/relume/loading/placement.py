"""Where each weight of a converted model lies in its one block of bytes."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from relume.backends.backend import PACK_ROWS, Backend, PackedRows
from relume.backends.ops import Matrix, Vector
from relume.formats.tensors import TensorType
from relume.loading.recipe import PlannedWeights
from relume.loading.type_mix import stays_float, target_types
from relume.types.errors import ConfigError

log = logging.getLogger("relume")

# Raise this whenever the same files and options would give another entry: another layout here, another manifest,
# or another plan for a family. Entries of other versions are then never used.
CONVERTER_VERSION = 7

ALIGNMENT = 64


class PlacedRows(NamedTuple):
    """Packed rows of one type."""

    type: str
    rows: int
    columns: int
    start: int
    end: int


class Placement(NamedTuple):
    """Matrices, then vectors, each aligned. It holds only what JSON can, and JSON gives its tuples back as lists."""

    matrices: dict[str, list[PlacedRows]]
    vectors: dict[str, tuple[int, Sequence[int]]]  # start and shape
    size: int

    def weights(self, data: NDArray[np.uint8], backend: Backend) -> dict[str, Matrix | Vector]:
        """Hand `data` to the back end, with no copy."""
        weights = {}
        for name, runs in self.matrices.items():
            weights[name] = backend.matrix(
                [
                    PackedRows(TensorType[kind], rows, columns, data[start:end])
                    for kind, rows, columns, start, end in runs
                ]
            )
        for name, (start, shape) in self.vectors.items():
            weights[name] = backend.vector(data[start : start + 4 * math.prod(shape)].view(np.float32).reshape(shape))
        return weights


def place(plan: PlannedWeights, backend: Backend, quantize: str | None) -> Placement:
    if quantize:
        _check_quantizable(plan, quantize)
    matrices: dict[str, list[PlacedRows]] = {}
    vectors: dict[str, tuple[int, Sequence[int]]] = {}
    end = 0
    for name, parts in plan.matrices.items():
        end += -end % ALIGNMENT
        runs = matrices[name] = []
        for part, kind in zip(parts, target_types(plan, name, quantize), strict=True):
            start, end = end, end + backend.packed_size(kind, part.rows, part.columns)
            if runs and runs[-1].type == kind.name and runs[-1].rows % PACK_ROWS == 0:
                # One run for all of a layer's experts keeps the manifest, and so a warm start, short.
                runs[-1] = runs[-1]._replace(rows=runs[-1].rows + part.rows, end=end)
            else:
                runs.append(PlacedRows(kind.name, part.rows, part.columns, start, end))
    for name, values in plan.vectors.items():
        end += -end % ALIGNMENT
        vectors[name] = (end, values.shape)
        end += values.nbytes
    return Placement(matrices, vectors, end)


def is_quantized(plan: PlannedWeights) -> bool:
    return not all(part.type.is_float for parts in plan.matrices.values() for part in parts)


def _check_quantizable(plan: PlannedWeights, quantize: str) -> None:
    types = {part.type for parts in plan.matrices.values() for part in parts}
    if quantized := sorted(kind.name for kind in types if not kind.is_float):
        raise ConfigError(
            f"The model is already quantised ({', '.join(quantized)}), and quantising twice loses quality. "
            f"Leave out quantize={quantize}, or use the model's safetensors or F16 file."
        )
    if ragged := [name for name, parts in plan.matrices.items() if parts[0].columns % 32 and not stays_float(name)]:
        log.warning("These matrices stay float, as their row length is no multiple of 32: %s.", ", ".join(ragged))
