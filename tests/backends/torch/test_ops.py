"""The plain ops against the native back end, and the Triton kernels against the plain ops and `gguf`."""

import logging

import numpy as np
import pytest
import torch

from relume.backends.caches import KVGroup
from relume.backends.ops import Attention, Scoring
from relume.formats.tensors import TensorType
from tests.support.kernels import integers, mixture, pack_matrix, random_rows, store_and_attend

TYPES = pytest.mark.parametrize("kind", TensorType, ids=lambda kind: kind.name)
FLOAT32, F16, BF16 = 1e-5, 2**-10, 2**-7  # what rounding both factors of a product may cost, at most


@pytest.fixture(params=["plain-against-native", "kernels-against-plain"])
def agree(request, plain):
    """Checks that `compute(backend)` is the same on two back ends, to within a share of its largest value."""
    on_kernels = request.param.startswith("kernels")
    other = request.getfixturevalue("kernels" if on_kernels else "native")
    tested, reference = (other, plain) if on_kernels else (plain, other)

    def check(compute, tolerance=FLOAT32):
        result, expected = compute(tested), compute(reference)
        assert result.shape == expected.shape and np.isfinite(expected).all()
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max())

    return check


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def check_linear(backend, x, parts, bias, tolerance):
    matrix = pack_matrix(backend, *((kind, data) for kind, data, _ in parts))
    weights = np.concatenate([values for _, _, values in parts]).astype(np.float64)
    vector = None if bias is None else backend.vector(bias)
    result = backend.run(lambda ops, x: ops.linear(x, matrix, vector), [x])
    expected, size = x @ weights.T, np.sqrt(x**2 @ weights.T**2)
    if bias is not None:
        expected, size = expected + bias, size + np.abs(bias)
    assert (np.abs(result - expected) <= 3 * tolerance * size).all()


@TYPES
@pytest.mark.parametrize("name", ["plain", "kernels"])
def test_embeddings_are_the_rows_that_gguf_reads(request, name, kind, rng):
    backend = request.getfixturevalue(name)
    data, values = random_rows(rng, kind, 21, 1280)
    table, ids = pack_matrix(backend, (kind, data)), integers(20, 0, 15, 16)
    result = backend.run(lambda ops, ids: ops.embed(table, ids), [ids])
    assert (np.abs(result - values[ids]) <= 1e-6 * np.abs(values[ids]).max(1, keepdims=True)).all()


@TYPES
@pytest.mark.parametrize("tokens", [1, 3])
def test_kernels_multiply_by_the_weights_that_gguf_reads(kernels, kind, tokens, rng):
    parts = [(kind, *random_rows(rng, kind, 21, 768))]
    rounding = FLOAT32 if tokens == 1 or kind is TensorType.F32 else BF16
    check_linear(kernels, normal(rng, tokens, 768), parts, normal(rng, 21) * 1e-4, rounding)


@pytest.mark.parametrize(("tokens", "columns"), [(1, 96), (1, 4128), (2, 96), (17, 1056), (150, 544)])
def test_kernels_take_mixed_types_and_ragged_tiles(kernels, tokens, columns, rng):
    kinds = {TensorType.Q4_0: 70, TensorType.F16: 9, TensorType.Q8_0: 16}
    parts = [(kind, *random_rows(rng, kind, rows, columns)) for kind, rows in kinds.items()]
    for bias in (None, normal(rng, 95)):
        check_linear(kernels, normal(rng, tokens, columns), parts, bias, FLOAT32 if tokens == 1 else BF16)


@pytest.mark.parametrize("kind", [TensorType.Q4_0, TensorType.Q8_0, TensorType.Q4_K, TensorType.Q6_K])
def test_kernels_take_extreme_codes_and_activations_past_f16(kernels, kind, rng):
    parts = [(kind, *random_rows(rng, kind, 16, 256, fill=[0x01, 0x7F, 0x80, 0xFF]))]
    check_linear(kernels, normal(rng, 2, 256) * 1e6, parts, None, BF16)


def test_large_matrices_are_converted_in_pieces(kernels, plain, rng, monkeypatch):
    monkeypatch.setattr("relume.backends.torch.weights._PIECE_VALUES", 1)
    parts = [(TensorType.Q6_K, *random_rows(rng, TensorType.Q6_K, 37, 256))]
    for backend in (kernels, plain):
        check_linear(backend, normal(rng, 1, 256), parts, None, FLOAT32)


def test_the_log_names_each_expanded_type_once(kernels, plain, rng, caplog):
    with caplog.at_level(logging.WARNING, "relume"):
        for backend in (kernels, plain):
            for kind in (TensorType.F16, TensorType.Q4_K, TensorType.IQ4_XS) * 2:
                pack_matrix(backend, (kind, random_rows(rng, kind, 16, 256)[0]))
    assert [message.partition(" on ")[0] for message in caplog.messages] == [
        "IQ4_XS weights are expanded to wider codes",
        "Q4_K weights are expanded to floats",
        "IQ4_XS weights are expanded to floats",
    ]


@pytest.mark.parametrize(("width", "size"), [(72, 72), (72, 24), (1200, 1200), (1280, 128)])
def test_rms_norm(agree, width, size, rng):
    x, weight = normal(rng, 3, width + 8), normal(rng, size)
    agree(lambda b: b.run(lambda ops, x: ops.rms_norm(ops.split(x, [8, width])[1], b.vector(weight), 0.01), [x]))


@pytest.mark.parametrize(
    "activation", ["silu", "gelu", "gelu_tanh", "quick_gelu", "sigmoid", "relu_squared", "signed_root"]
)
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # the interpreter's sigmoid, on its way to 0
@pytest.mark.parametrize("gated", [False, True])
def test_activations(agree, activation, gated, rng):
    def forward(ops, x):
        gate, up = ops.split(x, [1100, 1100])
        return ops.activate(gate, activation, up if gated else None)

    x = normal(rng, 2, 2200) * 3
    agree(lambda backend: backend.run(forward, [x]))


@pytest.mark.parametrize(("head", "pairs"), [(32, 16), (24, 9)])
def test_rope(agree, head, pairs, rng):
    inputs = [normal(rng, 4, 50 * head), rng.integers(0, 300, (4, 3), np.int32)]
    vectors = 0.7 ** np.arange(pairs, dtype=np.float32), np.arange(pairs, dtype=np.float32) % 3

    def compute(backend):
        def forward(ops, x, positions):
            table = ops.rope_table(positions, *map(backend.vector, vectors), 1.2)
            return ops.rope(ops.split(x, [head, 49 * head])[1], table, head)

        return backend.run(forward, inputs)

    agree(compute)


def test_one_column_of_weights_scales_each_row(agree, rng):
    def forward(ops, x):
        values, gate = ops.split(x, [40, 1])
        return ops.mix(values, ops.activate(gate, "sigmoid"))

    x = normal(rng, 3, 41)
    agree(lambda backend: backend.run(forward, [x]))


def test_ops_on_whole_rows(agree, rng):
    inputs = [normal(rng, 6, 40), normal(rng, 2, 40), integers(4, 1), integers([5, 4], [1, 1], [0, 2])]
    vectors = normal(rng, 40), normal(rng, 40)

    def compute(backend):
        def forward(ops, x, rows, places, picks):
            normed = ops.layer_norm(ops.put_rows(x, places, rows), *map(backend.vector, vectors), 1e-3)
            return ops.take_rows(ops.softcap(ops.add(ops.scale(x, 0.3), normed, -2.0), 1.5), picks)

        return backend.run(forward, inputs)

    agree(compute)


def test_ops_on_columns_and_parts(agree, rng):
    inputs, vectors = [normal(rng, 5, 63), integers(0, 15, 16, 111, 2**20)], normal(rng, 2, 60)

    def compute(backend):
        def forward(ops, x, indices):
            (few, many), (factors, offsets) = ops.split(x, [3, 60]), map(backend.vector, vectors)
            results = [
                ops.scale_columns(many, *pair) for pair in [(factors, offsets), (factors, None), (None, offsets)]
            ]
            results += [ops.clamp(many, -0.5, 1.0), ops.clamp(many, -np.inf, 0.0), ops.scale_parts(many, few)]
            return ops.join([*results, ops.sum_parts(many, 4), ops.position_factors(indices, 16, 0.1)])

        return backend.run(forward, inputs)

    agree(compute)


@pytest.mark.parametrize(
    ("sigmoid", "prefers", "renormalise"), [(False, False, True), (True, False, False), (True, True, True)]
)
@pytest.mark.parametrize("tokens", [1, 9])
def test_other_routers_and_experts_with_biases(agree, tokens, sigmoid, prefers, renormalise, rng):
    data, biases, factors = normal(rng, 6 * 16, 32).view(np.uint8), normal(rng, 6 * 16), normal(rng, 6)
    inputs = [normal(rng, tokens, 32), rng.integers(-2, 2, (tokens, 6)).astype(np.float32)]

    def compute(backend):
        preference = backend.vector(np.float32([0, 0.3, 0, -0.2, 0.3, 0])) if prefers else None
        stack = pack_matrix(backend, (TensorType.F32, data))

        def forward(ops, x, logits):
            choices, weights = ops.route(logits, 3, renormalise, Scoring(sigmoid, preference, backend.vector(factors)))
            return ops.join([weights, ops.routed_linear(x, stack, choices, backend.vector(biases))])

        return backend.run(forward, inputs)

    agree(compute)


@pytest.mark.parametrize("tokens", [1, 9])
def test_head_linear(agree, tokens, rng):
    data, x = normal(rng, 3 * 16, 32).view(np.uint8), normal(rng, tokens, 8 + 3 * 32)

    def compute(backend):
        stack = pack_matrix(backend, (TensorType.F32, data))
        return backend.run(lambda ops, x: ops.head_linear(ops.split(x, [8, 3 * 32])[1], stack, 3), [x])

    agree(compute)


@pytest.mark.parametrize(("tokens", "renormalise"), [(1, True), (40, False)])
def test_experts(agree, tokens, renormalise, rng):
    stacks = [normal(rng, 5 * rows, columns).view(np.uint8) for rows, columns in ((48, 32), (48, 32), (32, 48))]
    router = normal(rng, tokens, 5)
    router[0], router[1:, 3] = 0, -9  # a tie, and an expert that no token takes
    inputs = [normal(rng, tokens, 32), router]

    def compute(backend):
        experts = [pack_matrix(backend, (TensorType.F32, data)) for data in stacks]
        return backend.run(lambda ops, x, router: mixture(ops, x, router, experts, "silu", 2, renormalise), inputs)

    agree(compute)


@pytest.mark.parametrize("tokens", [1, 20])
def test_quantised_experts(kernels, plain, tokens, rng):
    stacks = [random_rows(rng, TensorType.Q5_1, 4 * 32, 32)[0] for _ in range(3)]
    inputs = [normal(rng, tokens, 32), normal(rng, tokens, 4)]

    def compute(backend):
        experts = [pack_matrix(backend, (TensorType.Q5_1, data)) for data in stacks]
        return backend.run(lambda ops, x, router: mixture(ops, x, router, experts, "gelu", 2, True), inputs)

    expected = compute(plain)
    atol = (FLOAT32 if tokens == 1 else BF16) * np.abs(expected).max()
    np.testing.assert_allclose(compute(kernels), expected, rtol=0, atol=atol)


def batch_of(spans, tables, wanted, mutual=False):
    """`spans` are each sequence's (first, end) cache indices."""
    indices = np.concatenate([np.arange(*span, dtype=np.int32) for span in spans])
    counts = [end - first for first, end in spans]
    last = np.repeat([end - 1 for _, end in spans], counts).astype(np.int32) if mutual else indices
    starts = np.repeat(np.arange(len(spans), dtype=np.int32) * tables.shape[1], counts)
    return [indices, last, np.arange(wanted, dtype=np.int32), starts, tables.ravel()]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "attention", "mutual"),
    [
        (2, 2, Attention(32, 0.3), False),
        (3, 1, Attention(24, 0.4, window=20, softcap=2.0), False),
        (8, 1, Attention(160, 0.1, window=70), True),
    ],
)
def test_paged_attention(agree, heads, kv_heads, attention, mutual, rng, monkeypatch):
    monkeypatch.setattr("relume.backends.torch.attention._PIECE_VALUES", 2000)
    tables = rng.permutation(30).astype(np.int32).reshape(3, 10)
    widths = [count * attention.head_size for count in (heads, kv_heads, kv_heads)]
    prompts, mixed, decoding = [(0, 130), (0, 3), (0, 15)], [(130, 131), (3, 40), (15, 16)], [(131, 132), (40, 41)]
    batches = [batch_of(prompts, tables, 1, mutual), batch_of(mixed, tables, 1, mutual), batch_of(decoding, tables, 2)]
    steps = [[normal(rng, len(batch[0]), sum(widths)), *batch] for batch in batches]

    def compute(backend):
        cache = backend.cache(KVGroup(2, kv_heads, attention.head_size), 30, 16)
        if hasattr(cache, "slots"):
            cache.slots.fill_(np.nan)

        def forward(ops, x, *batch):
            return store_and_attend(ops, ops.split(x, widths), attention, cache, 1, *batch)

        return np.concatenate([backend.run(forward, step) for step in steps])

    agree(compute, F16)


@pytest.mark.parametrize("gone", [-1, -(2**30)], ids=["minus one", "out of bounds"])
@pytest.mark.parametrize("name", ["native", "plain", "kernels"])
def test_blocks_behind_a_window_are_never_followed(request, name, gone, rng):
    backend, attention = request.getfixturevalue(name), Attention(16, 0.3, window=17)
    cache, x = backend.cache(KVGroup(1, 1, 16, window=17), 7, 16), normal(rng, 90, 64)
    if hasattr(cache, "slots"):
        cache.slots.fill_(np.nan)

    def forward(ops, x, *batch):
        return store_and_attend(ops, ops.split(x, [32, 16, 16]), attention, cache, 0, *batch)

    whole = backend.run(forward, [x, *batch_of([(0, 90)], integers(range(6)), 1)])
    for first, end in [(48, 90), (64, 65), (79, 80)]:
        tables = integers([gone if (block + 1) * 16 <= first - 16 else block for block in range(6)])
        result = backend.run(forward, [x[first:end], *batch_of([(first, end)], tables, 1)])
        np.testing.assert_allclose(result, whole[first:end], rtol=0, atol=F16 * np.abs(whole).max())


def test_a_captured_step_gathers_only_the_window(plain, rng, monkeypatch):
    attention, cache = Attention(16, 0.3, window=17), plain.cache(KVGroup(1, 1, 16, window=17), 7, 16)
    cache.slots.fill_(np.nan)
    x, located, locate = normal(rng, 65, 48), [], cache.locate

    def forward(ops, x, *batch):
        return store_and_attend(ops, ops.split(x, [16] * 3), attention, cache, 0, *batch)

    whole = plain.run(forward, [x, *batch_of([(0, 65)], integers(range(6)), 1)])
    monkeypatch.setattr(cache, "locate", lambda *arguments: located.append(locate(*arguments)) or located[-1])
    table = integers([-1, -1, -1, 3, 4, -1])
    batch = [*batch_of([(64, 65)], table, 1)[:-1], table]
    graph = plain.steps.capture(lambda ops, *batch: forward(ops, torch.tensor(x[64:]), *batch), batch)
    np.testing.assert_allclose(graph.replay(batch), whole[64:], atol=FLOAT32)
    assert located[-1].tolist() == [list(range(48, 65))]


def test_full_attention(agree, rng):
    sizes = np.array([5, 90, 1, 34])
    ends = sizes.cumsum()
    inputs = [normal(rng, 130, 3 * 48), *(np.repeat(edge, sizes).astype(np.int32) for edge in (ends - sizes, ends - 1))]

    def forward(ops, x, first, last):
        return ops.full_attention(*ops.split(x, [48] * 3), Attention(24, 0.2), first, last)

    agree(lambda backend: backend.run(forward, inputs), F16)


def test_values_past_f16_are_stored_as_its_largest(agree):
    step = [np.full((1, 48), 1e6, np.float32), *batch_of([(0, 1)], integers([0]), 1)]

    def compute(backend):
        cache = backend.cache(KVGroup(1, 1, 16), 1, 16)

        def forward(ops, x, *batch):
            return store_and_attend(ops, ops.split(x, [16] * 3), Attention(16, 1.0), cache, 0, *batch)

        return backend.run(forward, step)

    agree(compute)
