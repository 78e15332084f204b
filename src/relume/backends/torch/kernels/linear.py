"""Launches the matmul kernels, with tiles chosen from the shapes and the card's shared memory."""

import torch
from torch import Tensor

from relume.backends.torch.kernels import matmul
from relume.backends.torch.kernels.grids import PROGRAMS, ceil_div, power_of_two, shared_bytes, stages_within
from relume.backends.torch.products import rounded
from relume.backends.torch.weights import PANEL_ROWS, WORD_CODES, DeviceRun, Quantised

_EMBED_WORDS = 128
_LEAST_SPAN = 256  # columns; a shorter one would spend more on its partial sums than on its weights


def embed(table: Quantised, ids: Tensor) -> Tensor:
    columns = table.shape[1]
    out = torch.empty(len(ids), columns, dtype=torch.float32, device=ids.device)
    grid = len(ids), ceil_div(columns, _EMBED_WORDS * WORD_CODES)
    matmul.embed[grid](out, ids, *table.planes, _format(table), _EMBED_WORDS)
    return out


def gemv(out: Tensor, x: Tensor, run: DeviceRun, bias: Tensor | None = None, choices: Tensor | None = None) -> None:
    """Each row of `x` reads the weights by itself: all of them, or those of expert `choices[row]`."""
    outputs, form = out.shape[1], _format(run)
    tile_n = PANEL_ROWS if isinstance(run, Quantised) else 8
    # What is being loaded at once must cover memory's latency, so fewer programs take longer tiles.
    tile_k = min(2048 if outputs * len(x) <= PROGRAMS * tile_n else 1024, power_of_two(run.shape[1]))
    matmul.gemv[ceil_div(outputs, tile_n), len(x)](
        *(out, x, bias, choices, *_planes(run), out.stride(0), x.stride(0), (127 + form[0]) << 23),
        *(form, outputs, tile_n, tile_k),
        num_warps=max(1, tile_k // 128),
    )


def gemm(
    out: Tensor, x: Tensor, run: DeviceRun, bias: Tensor | None = None, routes: tuple[Tensor, Tensor] | None = None
) -> None:
    """With `routes`, which is (order, bounds), expert e multiplies the rows `order[bounds[e] : bounds[e + 1]]`."""
    (count, outputs), columns = out.shape, run.shape[1]
    experts = run.shape[0] // outputs
    # BF16 has float32's range, which the activations of some families need.
    x, factors = rounded(x, torch.bfloat16 if isinstance(run, Quantised) else run.dtype)
    tile_m = min(max(16, power_of_two(ceil_div(count, experts))), 64 if x.dtype == torch.float32 else 128)
    tile_n, tile_k = (128, 64) if tile_m >= 64 else (64, 128)
    tiles = experts if routes else ceil_div(count, tile_m), ceil_div(outputs, tile_n)
    # Few tiles would leave most of the card idle, so they share out the columns. The sum's order is fixed.
    wanted = 1 if routes else min(PROGRAMS // (tiles[0] * tiles[1] * max(1, tile_m // 32)), columns // _LEAST_SPAN)
    span = ceil_div(columns, tile_k << max(0, wanted.bit_length() - 1)) * tile_k
    spans = ceil_div(columns, span)
    sums = out if spans == 1 else out.new_empty(spans * count, outputs)
    matmul.gemm[(*tiles, spans)](
        *(sums, x, factors, bias, *(routes or (None, None)), *_planes(run), sums.stride(0), x.stride(0), count, span),
        *(_format(run), outputs, tile_m, tile_n, tile_k),
        num_warps=8 if tile_m >= 64 else 4,
        num_stages=stages_within(shared_bytes(x.device), (tile_m + tile_n) * tile_k * x.element_size()),
    )
    if spans > 1:
        torch.sum(sums.view(spans, count, outputs), 0, out=out)


def _planes(run: DeviceRun) -> tuple[Tensor | None, ...]:
    return run.planes if isinstance(run, Quantised) else (run, None, None, None, None, None)


def _format(run: DeviceRun) -> tuple[int, int, int, int, int]:
    if not isinstance(run, Quantised):
        return 0, 0, run.shape[1], 0, 0
    low, high, scales, _, group_scales, _ = run.planes
    bits = 4 if high is None else 4 + high.element_size()
    words, groups = low.shape[1], (scales if group_scales is None else group_scales).shape[1]
    return bits, run.zero, run.shape[1], words // scales.shape[1], words // groups
