from itertools import pairwise

import numpy as np
import pytest

from relume.backends.caches import KVGroup
from relume.backends.ops import BIAS_MARGIN, Attention
from tests.support.kernels import integers, replayed, store_and_attend


def to_f16(x):
    return x.clip(-65504, 65504).astype(np.float16)


def reference(q, k, v, attention, first, last, stored=to_f16):
    """Plain attention in float64, over keys and values as they are `stored`."""
    size = attention.head_size
    q = q.astype(np.float64).reshape(len(q), -1, size)
    k, v = (stored(x).astype(np.float64).reshape(len(x), -1, size) for x in (k, v))
    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) * attention.scale
    if attention.softcap:
        scores = attention.softcap * np.tanh(scores / attention.softcap)
    keys = np.arange(len(k))
    seen = (keys >= first[:, None]) & (keys <= last[:, None])
    if attention.window:
        seen &= keys[:, None] - keys < attention.window
    weights = np.exp(np.where(seen, scores - scores.max(axis=2, keepdims=True), -np.inf))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), v).reshape(len(q), -1)


def any_tokens(rng, length, heads, kv_heads, size):
    return [rng.standard_normal((length, count * size), np.float32) for count in (heads, kv_heads, kv_heads)]


def random_tokens(rng, length, heads, kv_heads, size):
    """Queries and keys that int16 holds exactly, so that only float rounding parts a kernel from the reference."""
    q, k, v = any_tokens(rng, length, heads, kv_heads, size)
    return [np.round(q * 256) / 256, np.round(k * 256) / 256, v]


def byte_tokens(rng, length, heads, kv_heads, size):
    """The same for a cache of bytes, which turns queries and keys by a Hadamard matrix."""
    turn = np.ones((1, 1))
    while size % (2 * len(turn)) == 0:
        turn = np.kron([[1, 1], [1, -1]], turn) / np.sqrt(2)
    turn = np.kron(np.eye(size // len(turn)), turn)
    q = random_tokens(rng, length, heads, kv_heads, size)[0].reshape(length, heads, size)
    codes = rng.integers(-126, 127, (2, length, kv_heads, size))
    np.put_along_axis(codes, rng.integers(size, size=(2, length, kv_heads, 1)), rng.choice([-127, 127]), axis=3)
    k, v = codes * rng.uniform(0.002, 0.02, (2, length, kv_heads, 1))
    return [x.reshape(length, -1).astype(np.float32) for x in (q @ turn, k @ turn, v)]


def relative_error(result, expected):
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


def attend(backend, sequences, attention, block_size, steps, precision="f16"):
    """Each step lists (sequence, begin, end). Blocks are handed out in a shuffled order."""
    needed = [-(-len(q) // block_size) for q, _, _ in sequences]
    tables = np.split(np.random.default_rng(1).permutation(sum(needed)).astype(np.int32), np.cumsum(needed)[:-1])
    kv_heads = sequences[0][1].shape[1] // attention.head_size
    cache = backend.cache(KVGroup(2, kv_heads, attention.head_size, precision=precision), sum(needed), block_size)

    def forward(ops, q, k, v, indices, starts, table):
        return store_and_attend(ops, (q, k, v), attention, cache, 1, indices, indices, None, starts, table)

    results = [np.full_like(q, np.nan) for q, _, _ in sequences]
    for step in steps:
        qkv = [np.concatenate([sequences[s][part][begin:end] for s, begin, end in step]) for part in range(3)]
        indices = np.concatenate([np.arange(begin, end, dtype=np.int32) for _, begin, end in step])
        starts = np.concatenate([np.full(end - begin, sum(needed[:s]), np.int32) for s, begin, end in step])
        out = backend.run(forward, [*qkv, indices, starts, np.concatenate(tables)])
        for s, begin, end in step:
            results[s][begin:end], out = out[: end - begin], out[end - begin :]
    return results


CASES = {
    "grouped": (6, 2, Attention(32, 0.3)),
    "one head each": (2, 2, Attention(64, 0.2)),
    "odd head size": (7, 1, Attention(20, 0.4)),
    "window": (2, 1, Attention(16, 0.5, window=37)),
    "window of one": (1, 1, Attention(16, 0.5, window=1)),
    "wide window, softcap": (4, 1, Attention(16, 1.0, window=270, softcap=3.0)),
}


every_case = pytest.mark.parametrize(("heads", "kv_heads", "attention"), CASES.values(), ids=CASES)


def causal(backend, qkv, attention, precision="f16"):
    return attend(backend, [qkv], attention, 32, [[(0, 0, len(qkv[0]))]], precision)[0]


def causal_reference(qkv, attention, stored=to_f16):
    return reference(*qkv, attention, np.zeros(len(qkv[0])), np.arange(len(qkv[0])), stored)


@every_case
def test_paged_attention_is_right(backend, rng, heads, kv_heads, attention):
    qkv = random_tokens(rng, 540, heads, kv_heads, attention.head_size)
    np.testing.assert_allclose(causal(backend, qkv, attention), causal_reference(qkv, attention), atol=2e-5)


@pytest.mark.parametrize(
    "attention", [Attention(16, 0.5, window=37), Attention(96, 0.1, softcap=3.0), Attention(64, 0.1)], ids=str
)
def test_attention_over_bytes_is_right(backend, rng, attention):
    qkv = byte_tokens(rng, 300, 6, 2, attention.head_size)
    expected = causal_reference(qkv, attention, np.asarray)
    np.testing.assert_allclose(causal(backend, qkv, attention, "u8"), expected, atol=2e-5)


@pytest.mark.parametrize("size", [20, 64, 256])
@pytest.mark.parametrize("scale", [1e-3, 1.0, 3000.0])
def test_integer_scores_cost_less_than_f16_itself(backend, rng, size, scale):
    (q, k, v), attention = any_tokens(rng, 100, 2, 1, size), Attention(size, 2 / np.sqrt(size) / scale**2)
    qkv = [q * scale, k * scale, v]
    in_f16 = causal_reference(qkv, attention)
    cost_of_f16 = relative_error(in_f16, causal_reference(qkv, attention, np.asarray))
    assert relative_error(causal(backend, qkv, attention), in_f16) < (1 if size <= 64 else 1.5) * cost_of_f16


@pytest.mark.parametrize("precision", ["f16", "u8"])
@pytest.mark.parametrize("pattern", [[1.0], [-1.953], [1.953] + [0.0] * 255])
def test_a_query_along_a_key_does_not_overflow(backend, rng, precision, pattern):
    along = np.resize(np.float32(pattern), 256)
    qkv = [np.stack([along, along]), np.stack([along, -along]), np.float32([[1] * 256, [-1] * 256])]
    np.testing.assert_allclose(causal(backend, qkv, Attention(256, 10.0), precision), 1, atol=1e-6)


@pytest.mark.parametrize("size", [20, 64, 128])
def test_bytes_keep_the_small_columns_of_a_key_beside_a_large_one(backend, rng, size):
    qkv, attention = any_tokens(rng, 100, 2, 1, size), Attention(size, size**-0.5)
    qkv[1][:, 3] += 60  # like a bias, which moves all of a query's scores alike

    def plainly_rounded(x):
        step = np.abs(x).max(axis=1, keepdims=True) / 127
        return np.round(x / step) * step

    exact = causal_reference(qkv, attention, np.asarray)
    plain_error = relative_error(causal_reference(qkv, attention, plainly_rounded), exact)
    assert relative_error(causal(backend, qkv, attention, "u8"), exact) < plain_error / 3


@pytest.mark.parametrize("size", [64, 128])
def test_integer_scores_keep_the_small_columns_of_a_key_beside_a_huge_one(backend, rng, size):
    qkv, attention = any_tokens(rng, 100, 2, 1, size), Attention(size, size**-0.5)
    qkv[1][:, 3] += 300  # like a large bias
    exact = causal_reference(qkv, attention, np.asarray)
    cost_of_f16 = relative_error(causal_reference(qkv, attention), exact)
    assert relative_error(causal(backend, qkv, attention), exact) < 1.5 * cost_of_f16


@pytest.mark.parametrize("precision", ["f16", "u8"])
@pytest.mark.parametrize("spoilt", [0, 1, 2], ids=["query", "key", "value"])
def test_a_nan_reaches_the_rows_that_see_it_and_no_others(backend, rng, precision, spoilt):
    qkv = any_tokens(rng, 40, 1, 1, 32)
    qkv[spoilt][21, 5] = np.nan
    rows = np.isnan(causal(backend, qkv, Attention(32, 0.2), precision)).any(axis=1).nonzero()[0]
    assert rows.tolist() == list(range(21, 40 if spoilt else 22))


@every_case
@pytest.mark.parametrize("precision", ["f16", "u8"])
def test_paged_attention_is_the_same_bits_however_it_is_cut(backend, rng, heads, kv_heads, attention, precision):
    main, other = (any_tokens(rng, length, heads, kv_heads, attention.head_size) for length in (540, 30))
    whole = causal(backend, main, attention, precision)
    assert np.isfinite(whole).all()

    cuts = [0, 1, 2, 19, 255, 256, 257, 260, 509, 515, 538, 539, 540]
    alone = [[(0, begin, end)] for begin, end in pairwise(cuts)]
    mixed = [[(1, 2 * index, 2 * index + 2), *step] for index, step in enumerate(alone)]
    for threads, block_size, steps in [(2, 32, alone), (1, 5, mixed), (3, 24, mixed), (9, 1, alone)]:
        backend.processor.threads = threads
        cut = attend(backend, [main, other], attention, block_size, steps, precision)[0]
        np.testing.assert_array_equal(cut, whole)


@pytest.mark.parametrize("wanted", [[], [39], [0, 1, 2, 17, 19, 20, 21, 39]], ids=str)
def test_a_last_layer_gives_its_logit_rows_the_same_bits(backend, rng, wanted):
    qkv, cache = any_tokens(rng, 40, 4, 2, 16), backend.cache(KVGroup(1, 2, 16), 2, 32)
    indices, starts = np.tile(np.arange(20, dtype=np.int32), 2), integers(0, 1).repeat(20)

    def logit_rows(only):
        def forward(ops, q, k, v, indices, rows, starts, table):
            attention = Attention(16, 0.3, logit_rows_only=only)
            out = store_and_attend(ops, (q, k, v), attention, cache, 0, indices, indices, rows, starts, table)
            return ops.take_rows(out, rows)

        return replayed(backend, forward, *qkv, indices, integers(*wanted), starts, integers(1, 0))

    assert np.isfinite(logit_rows(True)).all()
    np.testing.assert_array_equal(logit_rows(True), logit_rows(False))


def test_values_are_rounded_to_f16_and_clamped_to_its_range(backend, rng):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    v = np.concatenate([halves, -ties, np.nextafter(ties, np.inf), [1e9, -1e9]]).astype(np.float32).reshape(-1, 64)
    zeros, own = np.zeros_like(v), np.arange(len(v), dtype=np.int32)
    result = backend.run(lambda ops, q, v, i: ops.full_attention(q, q, v, Attention(64, 1.0), i, i), [zeros, v, own])
    np.testing.assert_array_equal(result, v.clip(-65504, 65504).astype(np.float16))


@pytest.mark.parametrize("span", [300, 64, 7])
def test_full_attention_within_spans(backend, rng, span):
    attention, qkv = Attention(72, 0.15), random_tokens(rng, 300, 2, 2, 72)
    first = np.arange(300, dtype=np.int32) // span * span
    last = np.minimum(first + span, 300) - 1
    inputs = [*qkv, first, last]
    graph = backend.capture(lambda ops, q, k, v, *spans: ops.full_attention(q, k, v, attention, *spans), inputs)
    np.testing.assert_allclose(graph.replay(inputs), reference(*qkv, attention, first, last), atol=2e-5)


@pytest.mark.parametrize("window", [0, 30])
def test_full_attention_with_a_window_and_a_bias_by_distance(backend, rng, window):
    attention, (q, k, v) = Attention(24, 0.3, window), random_tokens(rng, 300, 2, 1, 24)
    rows = np.arange(300, dtype=np.int32)
    first, last = np.where(rows < 7, 0, 7).astype(np.int32), np.where(rows < 7, 6, 299).astype(np.int32)
    table = np.pad(rng.normal(size=(2, 10)), ((0, 0), (BIAS_MARGIN - 1,) * 2), "edge").astype(np.float32)
    bias, offsets = backend.vector(table), rows - rows[:, None]
    found = replayed(
        backend,
        lambda ops, *inputs: ops.full_attention(*inputs[:3], attention, *inputs[3:], bias),
        q,
        k,
        v,
        first,
        last,
    )

    keys, values = (each.astype(np.float16).astype(np.float64) for each in (k, v))
    scores = q.reshape(300, 2, 24).swapaxes(0, 1) @ keys.T * 0.3 + table[:, (offsets + 20).clip(0, 39)]
    weights = np.exp(scores) * ((rows >= first[:, None]) & (rows <= last[:, None]) & (-offsets < (window or 300)))
    expected = weights @ values / weights.sum(2, keepdims=True)
    np.testing.assert_allclose(found, expected.swapaxes(0, 1).reshape(300, 48), atol=2e-3)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_span_gets_the_same_bits_wherever_it_is_packed(backend, rng, threads):
    backend.processor.threads, attention = threads, Attention(24, 0.3)
    spans = [random_tokens(rng, length, 2, 1, 24) for length in (5, 270, 1, 40)]

    def packed(*spans):
        lengths = np.array([len(q) for q, _, _ in spans], np.int32)
        ends = lengths.cumsum(dtype=np.int32)
        inputs = (
            *map(np.concatenate, zip(*spans, strict=True)),
            (ends - lengths).repeat(lengths),
            (ends - 1).repeat(lengths),
        )
        return replayed(backend, lambda ops, q, k, v, *ends: ops.full_attention(q, k, v, attention, *ends), *inputs)

    np.testing.assert_array_equal(packed(*spans), np.concatenate([packed(span) for span in spans]))


def test_a_window_costs_no_more_at_the_end_of_a_huge_context(backend, rng):
    """Scratch memory for all the segments before it would be hundreds of gigabytes."""
    attention, block_size = Attention(256, 0.1, window=24), 4096
    qkv, cache = random_tokens(rng, 40, 7, 7, 256), backend.cache(KVGroup(1, 7, 256, window=24), 2, block_size)

    def forward(ops, q, k, v, indices, starts, table):
        return store_and_attend(ops, (q, k, v), attention, cache, 0, indices, indices, None, starts, table)

    def last_token(blocks_behind):
        table = np.array([-1] * blocks_behind + [1, 0], np.int32)
        indices = np.arange(-30, 10, dtype=np.int32) + (blocks_behind + 1) * block_size
        starts = np.zeros(40, np.int32)
        backend.run(forward, [*qkv, indices, starts, table])
        return backend.run(forward, [*(x[-1:] for x in (*qkv, indices, starts)), table])

    expected = reference(*qkv, attention, np.zeros(40), np.arange(40))[-1:]
    np.testing.assert_allclose(last_token(0), expected, atol=2e-5)
    np.testing.assert_array_equal(last_token(2**18), last_token(0))
