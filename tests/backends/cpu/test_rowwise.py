import math

import numpy as np
import pytest

from tests.support.kernels import integers, replayed

ACTIVATIONS = {
    "identity": lambda x: x,
    "relu_squared": lambda x: x.clip(0) ** 2,
    "signed_root": lambda x: np.sign(x) * np.sqrt(np.abs(x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "quick_gelu": lambda x: x / (1 + np.exp(-1.702 * x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def assert_close(result, expected):
    np.testing.assert_allclose(result, expected, rtol=2e-6, atol=2e-6)


@pytest.fixture
def x(rng):
    return rng.standard_normal((200, 60), np.float32)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(backend, x, name):
    wide = np.concatenate([np.linspace(-12, 12, 11_996), [-300, -90, 90, 300]]).astype(np.float32).reshape(x.shape)
    expected = ACTIVATIONS[name](wide.astype(np.float64))
    assert_close(replayed(backend, lambda ops, x: ops.activate(x, name), wide), expected)
    assert_close(replayed(backend, lambda ops, x, y: ops.activate(x, name, y), wide, x), expected * x)


@pytest.mark.parametrize("length", [60, 20])
def test_rms_norm(backend, rng, x, length):
    weight, runs = rng.standard_normal(length, np.float32), x.astype(np.float64).reshape(-1, length)
    expected = runs / np.sqrt((runs**2).mean(axis=1, keepdims=True) + 0.01) * weight
    result = replayed(backend, lambda ops, x: ops.rms_norm(x, backend.vector(weight), 0.01), x)
    assert_close(result, expected.reshape(x.shape))


def test_layer_norm(backend, rng, x):
    weight, bias = rng.standard_normal((2, 60), np.float32)
    x += 2
    centred = x - x.mean(axis=1, keepdims=True, dtype=np.float64)
    expected = centred / np.sqrt(centred.var(axis=1, keepdims=True) + 0.01) * weight + bias
    vectors = backend.vector(weight), backend.vector(bias)
    assert_close(replayed(backend, lambda ops, x: ops.layer_norm(x, *vectors, 0.01), x), expected)


def test_arithmetic_on_split_columns(backend, x):
    def forward(ops, x):
        a, _, b = ops.split(x, [21, 18, 21])
        return ops.softcap(ops.add(ops.scale(a, 3), b, 0.5), 2)

    assert_close(replayed(backend, forward, x), 2 * np.tanh((3 * x[:, :21] + 0.5 * x[:, 39:]) / 2))


def test_join_puts_parts_side_by_side(backend, x):
    result = replayed(backend, lambda ops, x: ops.join(ops.split(x, [21, 1, 38])[::-1]), x)
    np.testing.assert_array_equal(result, np.hstack([x[:, 22:], x[:, 21:22], x[:, :21]]))


@pytest.mark.parametrize(("low", "high"), [(-0.5, 1.0), (-np.inf, 0.25), (0.0, np.inf)])
def test_clamp_lets_a_nan_through(backend, x, low, high):
    x[3, 7] = np.nan
    np.testing.assert_array_equal(replayed(backend, lambda ops, x: ops.clamp(x, low, high), x), x.clip(low, high))


def test_scale_columns(backend, rng, x):
    factors, offsets = rng.standard_normal((2, 60), np.float32)

    def result(*vectors):
        vectors = [None if each is None else backend.vector(each) for each in vectors]
        return replayed(backend, lambda ops, x: ops.scale_columns(x, *vectors), x)

    np.testing.assert_array_equal(result(factors, offsets), x * factors + offsets)
    np.testing.assert_array_equal(result(factors, None), x * factors)
    np.testing.assert_array_equal(result(None, offsets), x + offsets)


@pytest.mark.parametrize("parts", [1, 3, 12])
def test_parts_of_a_row_are_scaled_and_summed(backend, x, parts):
    by_part = x[:, parts:].reshape(200, parts, -1)

    def scaled(ops, x):
        return ops.scale_parts(*ops.split(x, [parts, 60 - parts])[::-1])

    def summed(ops, x):
        return ops.sum_parts(ops.split(x, [parts, 60 - parts])[1], parts)

    np.testing.assert_array_equal(replayed(backend, scaled, x), (by_part * x[:, :parts, None]).reshape(200, -1))
    assert_close(replayed(backend, summed, x), by_part.sum(2, dtype=np.float64))


def test_position_factors(backend):
    indices = integers(0, 15, 16, 31, 32, 111, 2**20, 2**31 - 1)
    result = replayed(backend, lambda ops, indices: ops.position_factors(indices, 16, 0.1), indices)
    assert_close(result[:, 0], 1 + 0.1 * np.log(1 + indices // 16))


@pytest.mark.parametrize("pairs", [15, 4])
def test_rope_on_three_axes_at_far_positions(backend, rng, x, pairs):
    positions = rng.integers(0, 2**20, (200, 3), np.int32)
    frequencies, axes = (1e4 ** (-np.arange(pairs) / pairs)).astype(np.float32), np.arange(pairs) % 3
    angles = (positions[:, axes].astype(np.float32) * frequencies).astype(np.float64)[:, None]
    a, b, rest = np.split(x.reshape(200, 2, 30), [pairs, 2 * pairs], axis=2)
    cos, sin = 1.25 * np.cos(angles), 1.25 * np.sin(angles)
    expected = np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=2).reshape(x.shape)

    def forward(ops, x, positions):
        return ops.rope(x, ops.rope_table(positions, backend.vector(frequencies), backend.vector(axes), 1.25), 30)

    assert_close(replayed(backend, forward, x, positions), expected)


def test_take_rows(backend, x):
    for indices in (integers(5, 5, 199), integers([0, 3], [2, 1]), integers()):
        result = replayed(backend, lambda ops, x, indices: ops.take_rows(x, indices), x, indices)
        np.testing.assert_array_equal(result.ravel(), x[indices].ravel())


def test_put_rows_leaves_its_argument_alone(backend, x):
    indices, expected = integers(7, 2), np.zeros_like(x)
    expected[indices] = x[:2] - x[indices]
    result = replayed(backend, lambda ops, x, i, rows: ops.add(ops.put_rows(x, i, rows), x, -1), x, indices, x[:2])
    np.testing.assert_array_equal(result, expected)


def test_denormals_are_flushed_on_every_thread_and_only_in_a_replay(backend):
    tiny = np.full((64, 8192), 1e-30, np.float32)
    assert not replayed(backend, lambda ops, x: ops.scale(x, 1e-10), tiny).any()
    assert tiny[0, 0] * np.float32(1e-10) > 0
