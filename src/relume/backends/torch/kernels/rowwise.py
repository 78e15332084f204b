"""Norms, rope and gated activations, each in one pass over memory."""

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def rms_norm(
    out, x, weight, x_stride, epsilon, RUNS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr
):
    """A program normalises `TILE` of a row's runs of `SIZE` columns."""
    token = tl.program_id(0).to(tl.int64)
    runs = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    lanes = tl.arange(0, LANES)[None, :]
    mask = (runs < RUNS) & (lanes < SIZE)
    values = tl.load(x + token * x_stride + runs * SIZE + lanes, mask, other=0)
    weights = tl.load(weight + lanes, lanes < SIZE)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + epsilon)
    tl.store(out + (token * RUNS + runs) * SIZE + lanes, values * weights, mask)


@triton.jit
def rope(out, x, table, x_stride, WIDTH: tl.constexpr, HEAD: tl.constexpr, PAIRS: tl.constexpr, TILE: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    place = columns % HEAD
    turns, leads = (columns < WIDTH) & (place < 2 * PAIRS), place < PAIRS
    x += token * x_stride + columns
    table += token * 2 * PAIRS + place % PAIRS
    own, partner = tl.load(x, columns < WIDTH), tl.load(x + tl.where(leads, PAIRS, -PAIRS), turns, other=0)
    cos, sin = tl.load(table, turns, other=1), tl.load(table + PAIRS, turns, other=0)
    tl.store(out + token * WIDTH + columns, own * cos + partner * tl.where(leads, -sin, sin), columns < WIDTH)


@triton.jit
def gate(out, x, times, x_stride, times_stride, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < WIDTH
    values = tl.load(x + token * x_stride + columns, mask, other=0)
    if ACTIVATION == "silu" or ACTIVATION == "sigmoid":
        share = tl.sigmoid(values)
    elif ACTIVATION == "quick_gelu":
        share = tl.sigmoid(1.702 * values)
    elif ACTIVATION == "gelu_tanh":
        share = tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    else:
        tl.static_assert(ACTIVATION == "gelu")
        share = 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    activated = share if ACTIVATION == "sigmoid" else values * share
    factors = tl.load(times + token * times_stride + columns, mask, other=0)
    tl.store(out + token * WIDTH + columns, activated * factors, mask)
