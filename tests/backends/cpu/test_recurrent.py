"""The recurrent kernels are exact. tests/backends/torch/test_recurrence.py holds them to transformers."""

from itertools import pairwise

import numpy as np
import pytest

from relume.backends.caches import StateGroup
from relume.backends.ops import LayerCache
from relume.types.errors import ModelError
from tests.support.recurrent import (
    FRESH,
    LAYERS,
    Conv,
    Delta,
    Mamba,
    Slots,
    chain,
    from_scratch,
    through_snapshots,
    tokens_for,
)

EACH_LAYER = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def assert_same_bits(result, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(result.view(np.int32), expected.view(np.int32))


def test_the_delta_rule_is_right(backend, rng):
    layer = Delta(2, 4, 24, 56)
    tokens = tokens_for(layer, rng, 30)
    tokens[3, -8:], tokens[4, -8:], tokens[5, :96] = 200, -200, 0  # saturated gates, and keys of no length
    q, k, v, a, b = np.split(tokens.astype(np.float64), np.cumsum(layer.widths)[:-1], axis=1)
    q, k = (x.reshape(30, 2, 24).repeat(2, axis=1) for x in (q, k))
    q, k = (x / np.sqrt((x**2).sum(axis=2, keepdims=True) + 1e-6) for x in (q, k))
    decay, strength = np.exp(layer.rates * np.logaddexp(0, a + layer.dt_bias)), 1 / (1 + np.exp(-b))
    state, expected = np.zeros((4, 24, 56)), []
    for row in range(30):
        state *= decay[row, :, None, None]
        delta = strength[row, :, None] * (v[row].reshape(4, 56) - np.einsum("hk,hkv->hv", k[row], state))
        state += k[row, :, :, None] * delta[:, None]
        expected.append(np.einsum("hk,hkv->hv", q[row], state).ravel() / np.sqrt(24))
    np.testing.assert_allclose(from_scratch(backend, layer, tokens), expected, atol=5e-7)


@pytest.mark.parametrize("name", [name for name, layer in LAYERS.items() if isinstance(layer, Mamba)])
def test_the_state_space_is_right(backend, rng, name):
    layer = LAYERS[name]
    tokens = tokens_for(layer, rng, 30)
    tokens[3, -layer.heads :], tokens[4, -layer.heads :] = 200, -200  # a step that forgets all, and one of nothing
    expected = layer.in_float64(tokens)
    errors = np.abs(from_scratch(backend, layer, tokens) - expected)
    assert errors[:3].max() < 2e-6 * np.abs(expected[:3]).max()  # before the large step hides the rest
    assert errors.max() < 2e-6 * np.abs(expected).max()


def test_groups_that_do_not_share_out_the_heads_are_refused(backend, rng):
    layer = Mamba(2, 3, 16, 4)
    with pytest.raises(ModelError, match="state_space"):
        from_scratch(backend, layer, tokens_for(layer, rng, 1))


@pytest.mark.parametrize("count", [1, 4])
def test_the_convolution_is_right(backend, rng, count):
    layer = Conv(21, count, None)
    tokens = tokens_for(layer, rng, 9)
    columns = [np.convolve(x, taps[::-1])[:9] for x, taps in zip(tokens.T, layer.taps.T, strict=True)]
    np.testing.assert_allclose(from_scratch(backend, layer, tokens), np.transpose(columns), atol=2e-6)


@EACH_LAYER
def test_the_bits_are_the_same_under_any_cut_neighbour_and_thread_count(backend, rng, layer):
    tokens, other = tokens_for(layer, rng, 24), tokens_for(layer, rng, 2)
    whole = from_scratch(backend, layer, tokens)
    for threads, cuts in [(1, range(25)), (3, [0, 1, 3, 6, 10, 23, 24]), (2, [0, 2, 24])]:
        backend.processor.threads, slots, pieces = threads, Slots(backend, layer), []
        for begin, end in pairwise(cuts):
            own = tokens[begin:end], chain(4 if begin else FRESH, *[4] * (end - begin))
            pieces.append(slots.run((other, chain(FRESH, 3, 3)), own, (other * np.nan, chain(FRESH, 5, 5)))[1])
        assert_same_bits(np.concatenate(pieces), whole)


@EACH_LAYER
def test_snapshots_forks_and_drafts_give_the_bits_of_starting_over(backend, rng, layer):
    for output, history in through_snapshots(backend, layer, rng):
        assert_same_bits(output, from_scratch(backend, layer, np.concatenate(history))[-len(output) :])


@EACH_LAYER
def test_a_graph_writes_its_own_part_and_nothing_else(backend, rng, layer):
    slots, tokens, table = Slots(backend, layer), tokens_for(layer, rng, 9), chain(FRESH, *[2] * 9)
    graph = backend.capture(slots.forward, [tokens, table])
    assert len(graph.replay([tokens[:0], table[:0]])) == 0
    assert_same_bits(graph.replay([tokens[:4], table[:4]]), from_scratch(backend, layer, tokens[:4]))
    written = np.isfinite(slots.values)
    assert written.sum() == written[2].sum() == layer.state_size


@EACH_LAYER
def test_a_state_of_another_shape_is_refused(backend, rng, layer):
    inputs = [tokens_for(layer, rng, 1), chain(FRESH, 0)]
    cache = backend.cache(StateGroup(1, (layer.state_size, layer.state_size - 1)), 1, 16)
    for index, part in [(0, 1), (0, 2), (1, 0)]:

        def forward(ops, x, table, index=index, part=part):
            return layer.apply(ops, backend, x, LayerCache(cache, index, table), part)

        with pytest.raises(ModelError, match="recurrent layer's state"):
            backend.run(forward, inputs)
