import numpy as np
import pytest

from relume.formats.rows import StoredRows
from relume.formats.tensors import TensorType

MATRIX = np.arange(12 * 5, dtype=np.float16).reshape(12, 5)
STORED = StoredRows(TensorType.F16, 12, 5, MATRIX.view(np.uint8).ravel())
TRANSPOSED = StoredRows(TensorType.F16, 5, 12, MATRIX.T.copy().view(np.uint8).ravel()).transposed(1)
STACK = StoredRows(
    TensorType.F16, 10, 6, MATRIX.reshape(2, 6, 5).swapaxes(1, 2).copy().view(np.uint8).ravel()
).transposed(2)
IN_HALVES = [0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11]

# A way to rearrange rows, and the rows of MATRIX that it gives.
VIEWS = {
    "whole": (lambda rows: rows, list(range(12))),
    "section": (lambda rows: rows.section(3, 7), list(range(3, 10))),
    "deinterleaved": (lambda rows: rows.deinterleaved(6), IN_HALVES),
    "section of deinterleaved": (lambda rows: rows.deinterleaved(6).section(2, 9), IN_HALVES[2:11]),
    "deinterleaved section": (lambda rows: rows.section(6, 6).deinterleaved(6), IN_HALVES[6:]),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("source", [STORED, TRANSPOSED, STACK], ids=["stored", "transposed", "transposed stack"])
def test_every_range_of_rows(source, view):
    rearrange, order = VIEWS[view]
    rows, expected = rearrange(source), MATRIX[order].view(np.uint8)
    np.testing.assert_array_equal(rows.read(), expected, strict=True)
    for stop in range(1, rows.rows + 1):
        for start in range(stop):
            np.testing.assert_array_equal(rows.read(start, stop), expected[start:stop], strict=True)


@pytest.mark.parametrize(
    ("rows", "spent"),
    [(STORED, [4, 4, 12]), (STORED.deinterleaved(6), [0, 6, 12]), (TRANSPOSED, [0, 0, 12]), (STACK, [0, 6, 12])],
    ids=["stored", "deinterleaved", "transposed", "transposed stack"],
)
def test_bytes_are_spent_once_no_later_row_needs_them(rows, spent):
    assert [sum(map(len, rows.spent(start, start + 4))) // 10 for start in (0, 4, 8)] == spent
