"""Products with weights, which are unpacked in registers and never written out.

One row of activations is bound by memory, and multiplies on the ordinary cores in float32: every program streams
one panel, which is one piece of memory. More rows go through the tensor cores. A `FORMAT` is
(bits, zero, columns, words a block, words a group), and has 0 bits for floats, which come in place of `low`.
"""

import triton
import triton.language as tl

from relume.backends.torch import weights

PANEL = tl.constexpr(weights.PANEL_ROWS)
CODES = tl.constexpr(weights.WORD_CODES)


@triton.jit
def _entries(plane, rows, words, mask, WORDS: tl.constexpr, WORDS_AN_ENTRY: tl.constexpr):
    panels = (rows // PANEL).to(tl.int64) * (WORDS // WORDS_AN_ENTRY * PANEL)
    return tl.load(plane + panels + (words // WORDS_AN_ENTRY * PANEL + rows % PANEL), mask, other=0)


@triton.jit
def _levels(bottoms, tops, places, base, BITS: tl.constexpr):
    """2 ** BITS + code, for the codes at `places` in their words.

    `base` has the bits of the float 2 ** BITS. The code becomes the top of its mantissa, which spares the slow
    conversion from an integer.
    """
    levels = (((bottoms >> (4 * places)) & 15) << (23 - BITS)) | base
    if BITS > 4:
        levels |= ((tops >> ((BITS - 4) * places)) & ((1 << (BITS - 4)) - 1)) << (27 - BITS)
    return levels.to(tl.float32, bitcast=True)


@triton.jit
def _load(low, high, scales, minima, group_scales, group_minima, rows, words, mask, FORMAT: tl.constexpr):
    """The codes in these words, and the factors that make them weights: `levels * scale + offset`."""
    BITS: tl.constexpr = FORMAT[0]
    WORDS: tl.constexpr = FORMAT[2] // CODES
    bottoms = _entries(low, rows, words, mask, WORDS, 1)
    tops = 0 if high is None else _entries(high, rows, words, mask, WORDS, 1).to(tl.int32)
    scale = _entries(scales, rows, words, mask, WORDS, FORMAT[3]).to(tl.float32)
    if group_scales is not None:
        scale *= _entries(group_scales, rows, words, mask, WORDS, FORMAT[4]).to(tl.float32)
    offset = scale * -((1 << BITS) + FORMAT[1])
    if minima is not None:
        minimum = _entries(minima, rows, words, mask, WORDS, FORMAT[3]).to(tl.float32)
        if group_minima is not None:
            minimum *= _entries(group_minima, rows, words, mask, WORDS, FORMAT[4]).to(tl.float32)
        offset += minimum
    return bottoms, tops, scale, offset


@triton.jit
def _weights(low, high, scales, minima, group_scales, group_minima, rows, words, mask, FORMAT: tl.constexpr):
    """Words are on axis 0, a word's eight codes on axis 1 and rows on axis 2."""
    bottoms, tops, scale, offset = _load(
        low, high, scales, minima, group_scales, group_minima, rows, words, mask, FORMAT
    )
    return (
        _levels(bottoms, tops, tl.arange(0, CODES)[None, :, None], (127 + FORMAT[0]) << 23, FORMAT[0]) * scale + offset
    )


@triton.jit
def embed(out, ids, low, high, scales, minima, group_scales, group_minima, FORMAT: tl.constexpr, WORDS: tl.constexpr):
    token = tl.program_id(0)
    words = tl.program_id(1) * WORDS + tl.arange(0, WORDS)[:, None, None]
    mask = words < FORMAT[2] // CODES
    row = tl.load(ids + token)
    values = _weights(low, high, scales, minima, group_scales, group_minima, row, words, mask, FORMAT)
    columns = words * CODES + tl.arange(0, CODES)[None, :, None]
    tl.store(out + token * FORMAT[2] + columns, values, mask)


@triton.jit
def gemv(
    out, x, bias, choices, low, high, scales, minima, group_scales, group_minima, out_stride, x_stride, base,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """A program makes `TILE_N` outputs of one token. With `choices`, the token takes that expert's rows.

    `base` is no constant because an instruction holds only one: so masking a code and adding `base` are one, not two.
    """
    COLUMNS: tl.constexpr = FORMAT[2]
    token = tl.program_id(1)
    x += token * x_stride
    outputs = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)
    rows = outputs
    if choices is not None:
        rows += tl.load(choices + token).to(tl.int32) * OUTPUTS
    if FORMAT[0] == 0:
        sums = tl.zeros((TILE_N, TILE_K), tl.float32)
        for first in tl.range(0, COLUMNS, TILE_K, loop_unroll_factor=2):
            columns = first + tl.arange(0, TILE_K)[None, :]
            mask = (outputs[:, None] < OUTPUTS) & (columns < COLUMNS)
            values = tl.load(low + rows[:, None].to(tl.int64) * COLUMNS + columns, mask, other=0)
            # Loaded in the weights' shape, the inputs take the weights' layout and not the other way round.
            sums += values.to(tl.float32) * tl.load(tl.broadcast_to(x + columns, mask.shape), mask, other=0)
        result = tl.sum(sums, 1)
    else:
        sums = tl.zeros((TILE_K // CODES, TILE_N), tl.float32)
        for first in tl.range(0, COLUMNS // CODES, TILE_K // CODES, loop_unroll_factor=2):
            words = first + tl.arange(0, TILE_K // CODES)[:, None]
            mask = words < COLUMNS // CODES  # a last panel is padded, so its rows need no mask
            bottoms, tops, scale, offset = _load(
                low, high, scales, minima, group_scales, group_minima, rows[None, :], words, mask, FORMAT
            )
            # A place at a time: one load of all eight would make the compiler move the weights between threads.
            products, total = tl.zeros_like(sums), tl.zeros(words.shape, tl.float32)
            for place in tl.static_range(CODES):
                inputs = tl.load(x + words * CODES + place, mask, other=0)
                products += _levels(bottoms, tops, place, base, FORMAT[0]) * inputs
                total += inputs
            sums += products * scale
            sums += total * offset
        result = tl.sum(sums, 0)
    if bias is not None:
        result += tl.load(bias + outputs, outputs < OUTPUTS)
    tl.store(out + token * out_stride + outputs, result, outputs < OUTPUTS)


@triton.jit(do_not_specialize=["count"])
def gemm(
    out, x, factors, bias, order, bounds, low, high, scales, minima, group_scales, group_minima,
    out_stride, x_stride, count, span_columns,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of tokens, tiles of outputs, spans of columns); each span has its own `count` rows of `out`.

    With `order`, the first axis counts experts, and expert e has the tokens `order[bounds[e] : bounds[e + 1]]`.
    `factors` has one for each token's sums. `span_columns` is no constant, so that a new batch size compiles nothing.
    """
    COLUMNS: tl.constexpr = FORMAT[2]
    outputs = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    span = tl.program_id(2)
    if order is None:
        rows = outputs
        begin = tl.program_id(0) * TILE_M
        end = tl.minimum(begin + TILE_M, count)
    else:
        rows = outputs + tl.program_id(0) * OUTPUTS
        begin = tl.load(bounds + tl.program_id(0))
        end = tl.load(bounds + tl.program_id(0) + 1)
    for first_token in range(begin, end, TILE_M):
        tokens = first_token + tl.arange(0, TILE_M)[:, None]
        live = tokens < end
        if order is not None:
            tokens = tl.load(order + tokens, live, other=0)
        sums = tl.zeros((TILE_M, TILE_N), tl.float32)
        for step in range(0, span_columns, TILE_K):
            first = span * span_columns + step
            columns = first + tl.arange(0, TILE_K)
            inputs = tl.load(x + tokens * x_stride + columns[None, :], live & (columns[None, :] < COLUMNS), other=0)
            if FORMAT[0] == 0:
                mask = (columns[:, None] < COLUMNS) & (outputs[None, :] < OUTPUTS)
                tile = tl.load(low + rows[None, :].to(tl.int64) * COLUMNS + columns[:, None], mask, other=0)
            else:
                words = first // CODES + tl.arange(0, TILE_K // CODES)[:, None, None]
                mask = (words < COLUMNS // CODES) & (outputs[None, None, :] < (OUTPUTS + PANEL - 1) // PANEL * PANEL)
                tile = _weights(
                    low, high, scales, minima, group_scales, group_minima, rows[None, None, :], words, mask, FORMAT
                )
                tile = tl.reshape(tile.to(inputs.dtype), (TILE_K, TILE_N))
            sums = tl.dot(inputs, tile, sums, input_precision="ieee")
        if factors is not None:
            sums *= tl.load(factors + tokens, live, other=0)
        if bias is not None:
            sums += tl.load(bias + outputs, outputs < tl.where(span == 0, OUTPUTS, 0), other=0)[None, :]
        places = (span * count + tokens).to(tl.int64) * out_stride + outputs[None, :]
        tl.store(out + places, sums, live & (outputs[None, :] < OUTPUTS))
