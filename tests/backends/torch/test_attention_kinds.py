"""Sinks, latent caches and sparse attention, against NumPy."""

from functools import partial

import numpy as np
import pytest
import torch

from relume.backends.ops import Batch, LayerCache
from tests.support.kernels import integers
from tests.support.paged import LAYERS, NOTE_SIZE, notes_read_back, steps_between, with_a_neighbour

every_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def single_tokens_captured(backend):
    """As the engine does, it gives a step with one token a sequence a graph, and a row of blocks for each token."""

    def execute(forward, inputs):
        x, indices, logit_rows, starts, tables = inputs
        if len(set(starts)) < len(starts):
            return backend.run(forward, inputs)
        table = tables.reshape(2, -1)[starts // (len(tables) // 2)]
        batch = [indices, logit_rows, np.arange(len(x), dtype=np.int32) * table.shape[1], table]
        graph = backend.steps.capture(lambda ops, *batch: forward(ops, torch.tensor(x), *batch), batch)
        return graph.replay(batch).numpy()

    return execute


@every_layer
@pytest.mark.parametrize("captured", [False, True])
def test_plain_ops(plain, layer, captured, rng):
    sequences = [layer.tokens(rng, 70), layer.tokens(rng, 20)]
    steps = with_a_neighbour(steps_between(0, 1, 3, 50, *range(61, 71)))
    result = layer.run(plain, sequences, steps, 5, single_tokens_captured(plain) if captured else None)
    np.testing.assert_allclose(result, layer.expected(sequences[0]), atol=2e-5)


@pytest.mark.parametrize("name", ["sinks", "sinks in a window", "latent", "sparse"])
def test_kernels(kernels, name, rng):
    """The last step's token shares its keys among several programs, and its sink must count once."""
    layer = LAYERS[name]
    tokens = layer.tokens(rng, 70)
    result = layer.run(kernels, [tokens], steps_between(0, 69, 70))
    np.testing.assert_allclose(result, layer.expected(tokens), atol=2**-9)


@every_layer
def test_no_tokens_give_no_rows_of_the_right_width(plain, layer, rng):
    tokens = layer.tokens(rng, 3)
    assert layer.run(plain, [tokens], steps_between(0, 0)).shape == (0, layer.expected(tokens).shape[1])


@pytest.mark.parametrize("captured", [False, True])
def test_notes(plain, captured, rng):
    notes = rng.standard_normal((23, NOTE_SIZE), np.float32)
    expected = notes.copy()
    expected[2::3, :5] *= 2
    execute = single_tokens_captured(plain) if captured else None
    result = notes_read_back(plain, notes, steps_between(0, 1, 3, 4, 17, 18, 23), 2, execute)
    np.testing.assert_array_equal(result, expected[(np.arange(23) - 2).clip(0)])


@pytest.mark.parametrize("name", ["native", "plain"])
def test_a_copied_block_brings_its_notes(request, name, rng):
    backend, notes = request.getfixturevalue(name), rng.standard_normal((5, NOTE_SIZE), np.float32)
    storage = backend.cache(LAYERS["sparse"].group, 3, 5)

    def forward(ops, x, indices, starts, table, store):
        batch, cache = Batch(*[indices] * 5, starts, [table]), LayerCache(storage, 1, table)
        if store:
            ops.store_notes(x, batch, cache)
        return ops.read_notes(batch, cache, 0)

    inputs = [notes, integers(*range(5)), integers(*[0] * 5)]
    backend.run(partial(forward, store=True), [*inputs, integers(2)])
    backend.copy_block(storage, 2, 1)
    np.testing.assert_array_equal(backend.run(partial(forward, store=False), [*inputs, integers(1)]), notes)
