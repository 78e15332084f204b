import numpy as np
import pytest

from relume.types.errors import ModelError


def floats(rows, width=32):
    return np.ones((rows, width), np.float32)


@pytest.mark.parametrize(
    "forward",
    [
        lambda ops, x, y: ops.add(x, y),
        lambda ops, x, y: ops.activate(x, "silu", y),
        lambda ops, x, y: ops.rope(x, y, 32),
        lambda ops, x, y: ops.mix(x, y),
    ],
    ids=["add", "activate", "rope", "mix"],
)
def test_rows_are_combined_only_with_as_many(backend, forward):
    graph = backend.capture(forward, [floats(8), floats(8)])
    assert len(graph.replay([floats(3), floats(3)])) == 3
    with pytest.raises(ModelError, match="combines 5 rows with 3"):
        graph.replay([floats(5), floats(3)])


def test_a_graph_counts_each_of_its_buffers_once(backend):
    def forward(ops, x):
        for _ in range(20):
            x = ops.scale(x, 2.0)
        return x

    x = floats(100, 48)
    assert backend.capture(forward, [x]).bytes == 3 * x.nbytes  # the input, and two that take turns
