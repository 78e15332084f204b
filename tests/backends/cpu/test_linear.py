import gguf
import numpy as np
import pytest

from relume.backends.backend import PackedRows
from relume.backends.cpu.processor import Tuning
from relume.formats.codebooks import CODEBOOKS, levels_of, take_apart
from relume.formats.tensors import TensorType
from relume.types.errors import ModelError
from tests.support.kernels import integers, mixture, pack_matrix, random_rows, replayed

every_type = pytest.mark.parametrize("stored_as", TensorType, ids=lambda kind: kind.name)
quantised = [kind for kind in TensorType if not kind.is_float]


def width_for(stored_as):
    return 75 if stored_as.is_float else 3 * stored_as.block_values


def whole_activations(rng, tokens, columns):
    """Activations that int8 holds exactly, so that only float rounding parts a kernel from the reference."""
    x = rng.integers(-127, 128, (tokens, columns)).astype(np.float32)
    x[:, ::16] = 127
    return x * np.float32(2.0) ** rng.integers(-8, 3, (tokens, 1)).astype(np.float32)


def linear(backend, matrix, x, bias=None):
    return replayed(backend, lambda ops, x: ops.linear(x, matrix, bias), x)


def assert_product(result, x, weights):
    exact = x.astype(np.float64) @ weights.T.astype(np.float64)
    size = np.abs(x).sum(axis=1, keepdims=True) * np.abs(weights).max(axis=1)
    assert np.all(np.abs(result - exact) <= 1e-6 * size)


@every_type
def test_embedding_equals_ggufs_dequantiser(backend, rng, stored_as):
    data, weights = random_rows(rng, stored_as, 37, width_for(stored_as))
    matrix, ids = pack_matrix(backend, (stored_as, data)), rng.permutation(37).astype(np.int32)
    result = replayed(backend, lambda ops, ids: ops.embed(matrix, ids), ids)
    assert np.all(np.abs(result - weights[ids]) <= 3e-7 * np.abs(weights[ids]).max(axis=1, keepdims=True))


@every_type
@pytest.mark.parametrize("tokens", [1, 27])
def test_product_equals_ggufs_dequantiser(backend, rng, stored_as, tokens):
    data, weights = random_rows(rng, stored_as, 37, width_for(stored_as))
    x = whole_activations(rng, tokens, weights.shape[1])
    assert_product(linear(backend, pack_matrix(backend, (stored_as, data)), x), x, weights)


@pytest.mark.parametrize("stored_as", quantised, ids=lambda kind: kind.name)
@pytest.mark.parametrize("repeats", [1, 5])
def test_extreme_codes_do_not_overflow(backend, rng, stored_as, repeats):
    data, weights = random_rows(rng, stored_as, 16, 256, fill=[0x00, 0xFF, 0x80, 0x7F, 0x77, 0x88, 0x0F, 0xF0])
    patterns = [[127], [-127], [127, 127, -127, -127]]
    x = np.array([np.resize(pattern, 256) for pattern in patterns] * repeats, np.float32)
    assert_product(linear(backend, pack_matrix(backend, (stored_as, data)), x), x, weights)


@every_type
def test_a_token_gets_the_same_bits_in_any_batch_on_any_threads(backend, rng, stored_as):
    data, _ = random_rows(rng, stored_as, 50, width_for(stored_as))
    matrix = pack_matrix(backend, (stored_as, data))
    x = rng.standard_normal((141, matrix.columns), np.float32)
    graph = backend.capture(lambda ops, x: ops.linear(x, matrix), [x])
    together = graph.replay([x]).copy()
    assert np.isfinite(together).all()
    for count in range(26):
        backend.processor.threads = 1 + count % 3
        np.testing.assert_array_equal(graph.replay([x[141 - count :]]), together[141 - count :])


@every_type
def test_no_tuning_changes_a_bit(backend, rng, stored_as):
    matrix = pack_matrix(backend, (stored_as, random_rows(rng, stored_as, 200, width_for(stored_as))[0]))
    backend.processor.threads = 1  # so that there are panels enough for four streams
    x = rng.standard_normal((29, matrix.columns), np.float32)
    expected = linear(backend, matrix, x)
    for tuning in (
        Tuning(1, 0, 0, 0, 0, 1, 1, 0),
        Tuning(2, 64, 4096, 2, 4, 3, 7, 1),
        Tuning(4, 800, 0, 0, 1, 12, 256, 0),
        Tuning(1, 0, 6144, 3, 1, 12, 256, 1),
    ):
        backend.processor.tuning = tuning
        for count in (1, 5, 29):
            np.testing.assert_array_equal(linear(backend, matrix, x[:count]), expected[:count])


@pytest.mark.parametrize("stored_as", [TensorType.Q4_K, TensorType.Q4_0, TensorType.F16], ids=lambda kind: kind.name)
def test_rows_so_long_that_threads_share_their_columns(backend, rng, stored_as):
    data, weights = random_rows(rng, stored_as, 16, 73 * 256)
    matrix, x = pack_matrix(backend, (stored_as, data)), whole_activations(rng, 19, 73 * 256)
    for count in (1, 19):
        assert_product(linear(backend, matrix, x[:count]), x[:count], weights)


@pytest.mark.parametrize("stored_as", quantised, ids=lambda kind: kind.name)
def test_each_group_of_activations_has_a_scale_of_its_own(backend, rng, stored_as):
    data, weights = random_rows(rng, stored_as, 32, 512)
    sizes = 10.0 ** rng.uniform(-1, 1, (20, 16, 1)) * 10.0 ** rng.integers(-9, 9, (20, 1, 1))
    x = (rng.standard_normal((20, 16, 32)) * sizes).astype(np.float32)
    error = linear(backend, pack_matrix(backend, (stored_as, data)), x.reshape(20, -1)) - x.reshape(20, -1) @ weights.T
    # A step is at most 2/127 of its group's largest, and rounding is off by a step over the root of 12.
    noise = (np.abs(x).max(axis=2) * 2 / 127 / np.sqrt(12)).repeat(32, axis=1).astype(np.float64)
    assert np.sqrt(np.mean(error.astype(np.float64) ** 2 / (noise**2 @ (weights**2).T))) < 0.85


def test_only_bf16_products_round_activations_and_as_gguf_does(backend, rng):
    identity = gguf.quantize(np.eye(40, dtype=np.float32), gguf.GGMLQuantizationType.BF16).view(np.uint8)
    x = rng.standard_normal((30, 40), np.float32)
    x[0, :2] = 1 + 2**-8, 1 + 3 * 2**-8  # ties
    rounded = gguf.dequantize(gguf.quantize(x, gguf.GGMLQuantizationType.BF16), gguf.GGMLQuantizationType.BF16)
    expected = rounded if backend.processor.instruction_set == "avx512-bf16" else x
    np.testing.assert_array_equal(linear(backend, pack_matrix(backend, (TensorType.BF16, identity)), x), expected)


def test_activations_are_rounded_to_the_nearest_of_255_levels(backend, rng):
    identity = np.zeros((32, 34), np.uint8)
    identity[:, :2], identity[:, 2:] = np.float16([1]).view(np.uint8), np.eye(32)
    x = rng.standard_normal((9, 32), np.float32)
    x[0] = 0
    result = linear(backend, pack_matrix(backend, (TensorType.Q8_0, identity)), x)
    assert np.all(np.abs(result - x) <= np.abs(x).max(axis=1, keepdims=True) / 254 * 1.0001)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("stored_as", [TensorType.Q4_0, TensorType.Q4_K, TensorType.Q8_0], ids=lambda kind: kind.name)
def test_an_activation_that_is_not_finite_spoils_its_own_row_only(backend, rng, bad, stored_as):
    matrix = pack_matrix(backend, (stored_as, random_rows(rng, stored_as, 16, 256)[0]))
    x = rng.standard_normal((3, 256), np.float32)
    x[1, 5] = bad
    assert np.isnan(linear(backend, matrix, x)).mean(axis=1).tolist() == [0, 1, 0]


@pytest.mark.parametrize("stored_as", CODEBOOKS, ids=lambda kind: kind.name)
@pytest.mark.parametrize("tokens", [2, 10])
def test_the_largest_entries_of_a_codebook_do_not_overflow(backend, rng, stored_as, tokens):
    """Each row repeats one entry, and each token has the signs of a row, so that its products all add up."""
    data, weights = random_rows(rng, stored_as, 256, 256, fill=range(256))
    levels = np.abs(levels_of(take_apart(data, stored_as), CODEBOOKS[stored_as]))
    x = np.where(weights[np.argsort(-levels.sum(1))[:tokens]] < 0, -127, 127)
    x = x.astype(np.float32)
    assert_product(linear(backend, pack_matrix(backend, (stored_as, data)), x), x, weights)


def test_parts_of_several_types_with_a_bias(backend, rng):
    shapes = [(TensorType.Q4_0, 32), (TensorType.Q4_0, 20), (TensorType.Q4_0, 16), (TensorType.F16, 7)]
    parts = [random_rows(rng, kind, rows, 64) for kind, rows in shapes]
    matrix = pack_matrix(backend, *[(kind, data) for (kind, _), (data, _) in zip(shapes, parts, strict=True)])
    assert [run.rows for run in matrix.runs] == [52, 16, 7]
    weights, x = np.concatenate([values for _, values in parts]), whole_activations(rng, 5, 64)
    plain, bias = linear(backend, matrix, x), rng.standard_normal(75, np.float32)
    assert_product(plain, x, weights)
    np.testing.assert_array_equal(linear(backend, matrix, x, backend.vector(bias)), plain + bias)
    ids = integers(74, 0, 51, 52)
    np.testing.assert_array_equal(replayed(backend, lambda ops, ids: ops.embed(matrix, ids), ids), weights[ids])


def make_experts(backend, rng, stored_as, used, renormalise):
    stacks = [random_rows(rng, stored_as, 6 * rows, columns) for rows, columns in [(32, 64), (32, 64), (64, 32)]]
    matrices = [pack_matrix(backend, (stored_as, data)) for data, _ in stacks]

    def forward(ops, x, logits):
        return mixture(ops, x, logits, matrices, "silu", used, renormalise)

    return forward, [w.reshape(6, -1, w.shape[1]) for _, w in stacks]


@pytest.mark.parametrize(("used", "renormalise"), [(1, False), (3, False), (3, True), (6, True)])
def test_experts(backend, rng, used, renormalise):
    forward, (gate, up, down) = make_experts(backend, rng, TensorType.F32, used, renormalise)
    x, logits = rng.standard_normal((40, 64), np.float32), rng.integers(0, 4, (40, 6)).astype(np.float32)
    expected = np.zeros((40, 64))
    for row, token in enumerate(x.astype(np.float64)):
        chosen, mass = np.argsort(-logits[row], kind="stable")[:used], np.exp(logits[row])
        for expert in chosen:
            hidden = gate[expert] @ token / (1 + np.exp(-gate[expert] @ token)) * (up[expert] @ token)
            expected[row] += down[expert] @ hidden * mass[expert] / (mass[chosen] if renormalise else mass).sum()
    np.testing.assert_allclose(replayed(backend, forward, x, logits), expected, atol=1e-5 * np.abs(expected).max())


def test_experts_give_a_token_the_same_bits_in_any_batch(backend, rng):
    forward, _ = make_experts(backend, rng, TensorType.Q4_0, 4, True)
    x, logits = rng.standard_normal((300, 64), np.float32), rng.standard_normal((300, 6), np.float32)
    logits[1] = np.nan
    together = replayed(backend, forward, x, logits)
    assert np.isfinite(together[2:]).all()
    for rows in (slice(0, 1), slice(290, 300)):
        np.testing.assert_array_equal(replayed(backend, forward, x[rows], logits[rows]), together[rows])


@pytest.mark.parametrize("stored_as", [TensorType.Q4_K, TensorType.IQ2_XS, TensorType.F16], ids=lambda kind: kind.name)
def test_busy_and_idle_experts_give_the_bits_of_their_own_matrices(backend, rng, stored_as):
    experts, used, rows, tokens = 256, 8, 48, 150
    data, _ = random_rows(rng, stored_as, experts * rows, 256)
    stack, x = pack_matrix(backend, (stored_as, data)), rng.standard_normal((tokens, 256), np.float32)
    logits = rng.standard_normal((tokens, experts), np.float32) + 12 / np.arange(1, experts + 1, dtype=np.float32)
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, :used]
    assert {0, 1, 2, tokens} <= set(np.bincount(chosen.ravel(), minlength=experts))

    def forward(ops, x, logits):
        return ops.routed_linear(x, stack, ops.route(logits, used, False)[0])

    by_every_expert = linear(backend, stack, x).reshape(tokens, experts, rows)
    expected = np.take_along_axis(by_every_expert, chosen[..., None], axis=1)
    np.testing.assert_array_equal(replayed(backend, forward, x, logits), expected.reshape(tokens, -1))


def test_shapes_that_would_read_out_of_bounds_are_refused(backend, rng):
    with pytest.raises(ModelError, match="no 16 x 64 Q4_0 matrix"):
        backend.matrix([PackedRows(TensorType.Q4_0, 16, 64, np.zeros(288, np.uint8))])
    matrix = pack_matrix(backend, (TensorType.F16, random_rows(rng, TensorType.F16, 16, 64)[0]))
    with pytest.raises(ModelError, match="linear"):
        linear(backend, matrix, np.zeros((1, 32), np.float32))
