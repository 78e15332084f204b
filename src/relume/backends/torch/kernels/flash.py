"""Attention with a running softmax, on the tensor cores. Keys and values are F16, as (slots, KV heads, head size)."""

import triton
import triton.language as tl

from relume.backends.torch import attention
from relume.backends.torch.kernels.rowwise import tanh

F16_MAX = tl.constexpr(attention.F16_MAX)


@triton.jit
def _to_f16(x):
    return tl.clamp(x, -F16_MAX, F16_MAX, propagate_nan=tl.PropagateNan.ALL).to(tl.float16)


@triton.jit
def _slots(blocks, indices, mask, BLOCK_SIZE: tl.constexpr):
    return tl.load(blocks + indices // BLOCK_SIZE, mask, other=0).to(tl.int64) * BLOCK_SIZE + indices % BLOCK_SIZE


@triton.jit
def store(
    keys, values, k, v, cache_indices, table_starts, block_table, k_stride, v_stride,
    WIDTH: tl.constexpr, BLOCK_SIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = _slots(block_table + tl.load(table_starts + token), tl.load(cache_indices + token), True, BLOCK_SIZE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    tl.store(keys + slot * WIDTH + columns, _to_f16(tl.load(k + token * k_stride + columns, mask)), mask)
    tl.store(values + slot * WIDTH + columns, _to_f16(tl.load(v + token * v_stride + columns, mask)), mask)


@triton.jit(do_not_specialize=["count", "window"])
def attend(
    out, log_sums, q, keys, values, anchors, lasts, table_starts, block_table, sinks, q_stride, count, window, scale,
    SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DIMENSIONS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes up to `TOKENS` tokens of one sequence, all query heads of one KV head, and one split of the keys.

    A token sees the keys from `anchor - window + 1` to its last. With no block table, a key's index is its slot.
    """
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    rows = tl.arange(0, ROWS)
    if block_table is None:
        leader = tl.program_id(0) * TOKENS
    else:
        # There is a program for each token, and it works if its token begins a tile or a sequence.
        leader = tl.program_id(0)
        start = tl.load(table_starts + leader)
        if start == tl.load(table_starts + leader - 1, leader % TOKENS != 0, other=-1):
            return
    tokens = leader + rows // GROUP
    live = tokens < tl.minimum((leader // TOKENS + 1) * TOKENS, count)
    if block_table is not None:
        live &= tl.load(table_starts + tokens, live, other=-1) == start
    first = tl.maximum(tl.load(anchors + tokens, live, other=0) - window + 1, 0)
    last = tl.load(lasts + tokens, live, other=-1)
    begin, end = tl.min(tl.where(live, first, 2**31 - 1)), tl.max(last) + 1
    share = tl.cdiv(end - begin, splits * KEYS) * KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)

    heads = kv_head * GROUP + rows % GROUP
    dimensions = tl.arange(0, DIMENSIONS)[None, :]
    mask = live[:, None] & (dimensions < HEAD)
    queries = _to_f16(tl.load(q + (tokens.to(tl.int64) * q_stride + heads * HEAD)[:, None] + dimensions, mask, other=0))
    best = tl.full((ROWS,), -1e30, tl.float32)  # finite, so that a row with no key yet makes no NaN
    total = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # the first split starts as if it had seen one key, whose value is 0
        best = tl.where(split == 0, tl.load(sinks + heads), best)
        total = tl.where(split == 0, 1.0, total)
    sums = tl.zeros((ROWS, DIMENSIONS), tl.float32)
    for first_key in range(begin, end, KEYS):
        indices = first_key + tl.arange(0, KEYS)
        written = indices < end
        slots = indices if block_table is None else _slots(block_table + start, indices, written, BLOCK_SIZE)
        places = ((slots * KV_HEADS + kv_head) * HEAD)[:, None] + dimensions
        present = written[:, None] & (dimensions < HEAD)
        scores = tl.dot(queries, tl.trans(tl.load(keys + places, present, other=0))) * scale
        if SOFTCAP != 0:
            scores = tanh(scores / SOFTCAP) * SOFTCAP
        visible = (indices[None, :] >= first[:, None]) & (indices[None, :] <= last[:, None])
        scores = tl.where(visible, scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        total = total * fade + tl.sum(weights, 1)
        sums = tl.dot(weights.to(tl.float16), tl.load(values + places, present, other=0), sums * fade[:, None])
        best = new_best

    total = tl.maximum(total, 1.0)  # the best key weighs 1, so this changes only a split with no key
    results = (tokens.to(tl.int64) * (KV_HEADS * GROUP) + heads) * splits + split
    tl.store(out + results[:, None] * HEAD + dimensions, sums / total[:, None], mask)
    if log_sums is not None:
        tl.store(log_sums + results, best + tl.log(total), live)


@triton.jit
def merge(out, parts, log_sums, HEAD: tl.constexpr, DIMENSIONS: tl.constexpr, SPLITS: tl.constexpr):
    """A program joins the splits of one head of one token."""
    head = tl.program_id(0)
    splits, dimensions = head * SPLITS + tl.arange(0, SPLITS), tl.arange(0, DIMENSIONS)
    logs = tl.load(log_sums + splits)
    values = tl.load(parts + splits[:, None] * HEAD + dimensions[None, :], dimensions[None, :] < HEAD, other=0)
    weights = tl.exp(logs - tl.max(logs))
    tl.store(out + head * HEAD + dimensions, tl.sum(values * weights[:, None], 0) / tl.sum(weights), dimensions < HEAD)
