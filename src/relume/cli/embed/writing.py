"""Vectors as JSON Lines, or as one NumPy array."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from relume.cli.whole_files import whole_or_not_at_all

Vectors = Iterable[tuple[str | int, NDArray[np.float32]]]  # each with its id


def write_vectors(vectors: Vectors, count: int, path: Path | None) -> None:
    """To standard output without a path."""
    if path is None:
        for line in _json_lines(vectors):
            print(line)
        return
    with whole_or_not_at_all(path) as file:
        if path.suffix.lower() == ".npy":
            _write_array(vectors, count, file)
        else:
            file.writelines(f"{line}\n".encode() for line in _json_lines(vectors))


def _json_lines(vectors: Vectors) -> Iterator[str]:
    return (json.dumps({"id": row_id, "embedding": vector.tolist()}) for row_id, vector in vectors)


def _write_array(vectors: Vectors, count: int, file: BinaryIO) -> None:
    """Row by row, so that it need not fit in memory."""
    for index, (_, vector) in enumerate(vectors):
        if index == 0:
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, len(vector))}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(vector.astype("<f4").tobytes())
