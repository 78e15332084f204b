"""Sinks, latent caches and sparse attention."""

from dataclasses import replace

import numpy as np
import pytest

from relume.types.errors import ConfigError
from tests.support.paged import LAYERS, NOTE_SIZE, Layer, notes_read_back, steps_between, with_a_neighbour

OVER_BYTES = {f"{name}, bytes": replace(LAYERS[name], precision="u8") for name in ("sinks", "sparse")}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_it_is_right(backend, rng, layer):
    tokens = layer.tokens(rng, 280)
    np.testing.assert_allclose(layer.run(backend, [tokens], steps_between(0, 280)), layer.expected(tokens), atol=2e-5)


@pytest.mark.parametrize("layer", (LAYERS | OVER_BYTES).values(), ids=LAYERS | OVER_BYTES)
def test_it_is_the_same_bits_however_it_is_cut(backend, rng, layer):
    sequences = [layer.tokens(rng, 290), layer.tokens(rng, 30)]
    whole = layer.run(backend, sequences, steps_between(0, 290))
    assert np.isfinite(whole).all()
    alone = steps_between(0, 1, 2, 19, 20, 255, 256, 257, 260, *range(278, 291))
    for threads, block_size, steps in [(1, 5, with_a_neighbour(alone)), (9, 24, alone)]:
        backend.processor.threads = threads
        np.testing.assert_array_equal(layer.run(backend, sequences, steps, block_size), whole)


def test_more_groups_than_one_task_scores(backend, rng):
    layer = LAYERS["sparse, single tokens"]
    tokens = layer.tokens(rng, 560)
    result = layer.run(backend, [tokens], steps_between(0, 550, *range(551, 561)))
    np.testing.assert_allclose(result, layer.expected(tokens), atol=2e-5)


def test_when_all_groups_tie_the_earliest_are_chosen(backend):
    layer = Layer(1, 1, 40, group_size=4, groups=2)
    tokens = np.zeros((40, sum(layer.widths)), np.float32)
    tokens[:, 80:120] = np.eye(40)  # so a result shows which values it took
    result = layer.run(backend, [tokens], steps_between(0, 40))
    assert result[38].nonzero()[0].tolist() == [*range(8), 36, 37, 38]
    assert result[39].nonzero()[0].tolist() == [*range(8)]


def test_a_selection_with_room_for_all_groups_gives_the_bits_of_dense_attention(backend, rng):
    dense, steps = Layer(2, 1, 16), steps_between(0, 139, 140)
    tokens = [dense.tokens(rng, 140)]
    sparse = replace(dense, group_size=4, groups=35)
    np.testing.assert_array_equal(sparse.run(backend, tokens, steps), dense.run(backend, tokens, steps))


@pytest.mark.parametrize("back", [0, 1, 7])
def test_notes(backend, rng, back):
    notes = rng.standard_normal((23, NOTE_SIZE), np.float32)
    expected = notes.copy()
    expected[2::3, :5] *= 2
    result = notes_read_back(backend, notes, steps_between(0, 3, 4, 17, 23), back)
    np.testing.assert_array_equal(result, expected[(np.arange(23) - back).clip(0)])


def test_latents_have_no_form_in_bytes(backend):
    with pytest.raises(ConfigError, match="compressed already"):
        backend.cache(replace(LAYERS["latent"], precision="u8").group, 1, 16)
