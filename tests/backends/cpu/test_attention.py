from itertools import pairwise

import numpy as np
import pytest

from relume.backends.caches import KVGroup
from relume.backends.ops import Attention
from tests.support.kernels import replayed, store_and_attend


def reference(q, k, v, attention, first, last):
    """Plain attention in float64, over keys and values rounded to F16."""
    size = attention.head_size
    q = q.astype(np.float64).reshape(len(q), -1, size)
    k, v = (x.clip(-65504, 65504).astype(np.float16).astype(np.float64).reshape(len(x), -1, size) for x in (k, v))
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


def random_tokens(rng, length, heads, kv_heads, size):
    return [rng.standard_normal((length, count * size), np.float32) for count in (heads, kv_heads, kv_heads)]


def attend(backend, sequences, attention, block_size, steps):
    """Each step lists (sequence, begin, end). Blocks are handed out in a shuffled order."""
    needed = [-(-len(q) // block_size) for q, _, _ in sequences]
    tables = np.split(np.random.default_rng(1).permutation(sum(needed)).astype(np.int32), np.cumsum(needed)[:-1])
    kv_heads = sequences[0][1].shape[1] // attention.head_size
    cache = backend.cache(KVGroup(2, kv_heads, attention.head_size), sum(needed), block_size)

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


@pytest.mark.parametrize(("heads", "kv_heads", "attention"), CASES.values(), ids=CASES)
def test_paged_attention_is_right_and_the_same_bits_however_it_is_cut(backend, rng, heads, kv_heads, attention):
    main, other = (random_tokens(rng, length, heads, kv_heads, attention.head_size) for length in (540, 30))
    (whole,) = attend(backend, [main], attention, 32, [[(0, 0, 540)]])
    expected = reference(*main, attention, np.zeros(540), np.arange(540))
    np.testing.assert_allclose(whole, expected, atol=2e-5)

    cuts = [0, 1, 2, 19, 255, 256, 257, 260, 509, 515, 538, 539, 540]
    alone = [[(0, begin, end)] for begin, end in pairwise(cuts)]
    mixed = [[(1, 2 * index, 2 * index + 2), *step] for index, step in enumerate(alone)]
    for threads, block_size, steps in [(2, 32, alone), (1, 5, mixed), (3, 24, mixed)]:
        backend.processor.threads = threads
        np.testing.assert_array_equal(attend(backend, [main, other], attention, block_size, steps)[0], whole)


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
