"""Routers that score in other ways than by a softmax, experts with biases, and a matrix for each head."""

import numpy as np
import pytest

from relume.backends.ops import Scoring
from relume.formats.tensors import TensorType
from tests.support.kernels import pack_matrix, random_rows, replayed


@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.parametrize(("sigmoid", "prefers"), [(False, False), (True, False), (True, True)])
def test_choices_weights_and_biases(backend, rng, sigmoid, prefers, renormalise):
    data, matrices = random_rows(rng, TensorType.F32, 6 * 16, 8)
    stack, biases = pack_matrix(backend, (TensorType.F32, data)), rng.standard_normal((6, 16), np.float32)
    x, logits = rng.standard_normal((30, 8), np.float32), rng.integers(-2, 2, (30, 6)).astype(np.float32)
    preference, factors = np.float32([0, 0.3, 0, -0.2, 0.3, 0]) * prefers, rng.uniform(0.5, 2, 6).astype(np.float32)
    scoring = Scoring(sigmoid, backend.vector(preference) if prefers else None, backend.vector(factors))

    def forward(ops, x, logits):
        choices, weights = ops.route(logits, 3, renormalise, scoring)
        return ops.join([weights, ops.routed_linear(x, stack, choices, backend.vector(biases))])

    scores = np.exp(logits) / (1 + np.exp(logits) if sigmoid else np.exp(logits).sum(1, keepdims=True))
    chosen = np.argsort(-(scores + preference), axis=1, kind="stable")[:, :3]
    weights = np.take_along_axis(scores, chosen, 1)
    weights *= factors[chosen] / (weights.sum(1, keepdims=True) if renormalise else 1)
    outputs = ((x @ matrices.T).reshape(30, 6, 16) + biases)[np.arange(30)[:, None], chosen]
    expected = np.hstack([weights, outputs.reshape(30, -1)])
    np.testing.assert_allclose(replayed(backend, forward, x, logits), expected, atol=1e-5)


def test_sigmoids_that_all_vanish_give_no_nan(backend):
    logits = np.full((1, 4), -200, np.float32)
    result = replayed(backend, lambda ops, logits: ops.route(logits, 2, True, Scoring(sigmoid=True))[1], logits)
    np.testing.assert_allclose(result, 0, atol=1e-9)


@pytest.mark.parametrize("stored_as", [TensorType.F16, TensorType.Q8_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize(("tokens", "heads"), [(1, 3), (20, 3), (2, 1)])
def test_each_head_gets_the_bits_of_its_own_matrix(backend, rng, stored_as, tokens, heads):
    data, _ = random_rows(rng, stored_as, heads * 16, 32)
    stack, x = pack_matrix(backend, (stored_as, data)), rng.standard_normal((tokens, 5 + heads * 32), np.float32)

    def by_head(ops, x):
        matrices = [pack_matrix(backend, (stored_as, rows)) for rows in np.split(data, heads)]
        return ops.join(list(map(ops.linear, ops.split(x, [5] + [32] * heads)[1:], matrices)))

    result = replayed(backend, lambda ops, x: ops.head_linear(ops.split(x, [5, heads * 32])[1], stack, heads), x)
    np.testing.assert_array_equal(result, backend.run(by_head, [x]))
