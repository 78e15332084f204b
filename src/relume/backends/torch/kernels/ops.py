"""`Ops` on CUDA: Triton kernels where PyTorch has no op, or would need several."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from relume.backends.ops import Activation, Attention, Batch, LayerCache, Selection
from relume.backends.torch.attention import to_stored
from relume.backends.torch.kernels import flash, linear, rowwise
from relume.backends.torch.kernels.grids import PROGRAMS, ceil_div, power_of_two, shared_bytes, stages_within
from relume.backends.torch.ops import TorchOps
from relume.backends.torch.weights import Quantised, TorchMatrix
from relume.types.errors import ModelError

_TILE = 1024  # columns a program, in the kernels that work along a row
_MOST_SPLITS = 32
_NO_WINDOW = 2**31 - 1
_SMALL_BUFFERS = 2048  # bytes of shared memory, for block numbers and reductions


class TritonOps(TorchOps):
    """Only ops that it leaves to `TorchOps` read a value back, and only when they are not being captured."""

    def embed(self, table: TorchMatrix, ids: Tensor) -> Tensor:
        (run,) = table
        return linear.embed(run, ids) if isinstance(run, Quantised) else super().embed(table, ids)

    def linear(self, x: Tensor, weights: TorchMatrix, bias: Tensor | None = None) -> Tensor:
        if len(x) != 1 and len(weights) == 1 and isinstance(weights[0], Tensor):
            return super().linear(x, weights, bias)  # cuBLAS
        out, first = x.new_empty(len(x), sum(run.shape[0] for run in weights)), 0
        for run in weights if len(x) else ():
            rows = slice(first, first := first + run.shape[0])
            (linear.gemv if len(x) == 1 else linear.gemm)(out[:, rows], x, run, None if bias is None else bias[rows])
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out, runs, lanes = x.new_empty(x.shape), x.shape[1] // len(weight), power_of_two(len(weight))
        tile = min(power_of_two(runs), max(1, _TILE // lanes))
        rowwise.rms_norm[len(x), ceil_div(runs, tile)](
            out,
            x,
            weight,
            x.stride(0),
            float(epsilon),
            runs,
            len(weight),
            tile,
            lanes,
            num_warps=4 if lanes <= _TILE else 8,
        )
        return out

    def activate(self, x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
        if times is None or activation in ("identity", "relu_squared", "signed_root"):
            return super().activate(x, activation, times)
        out = x.new_empty(x.shape)
        rowwise.gate[_along_rows(x)](out, x, times, x.stride(0), times.stride(0), activation, x.shape[1], _TILE)
        return out

    def rope(self, x: Tensor, table: Tensor, head_size: int) -> Tensor:
        out, pairs = x.new_empty(x.shape), table.shape[1] // 2
        rowwise.rope[_along_rows(x)](out, x, table.contiguous(), x.stride(0), x.shape[1], head_size, pairs, _TILE)
        return out

    def store_kv(self, k: Tensor, v: Tensor, batch: Batch, cache: LayerCache) -> None:
        if cache.storage.group.latent_size:
            super().store_kv(k, v, batch, cache)
            return
        flash.store[_along_rows(k)](
            *(*cache.storage.slots[cache.layer], k, v, batch.cache_indices, batch.table_starts, cache.table),
            *(k.stride(0), v.stride(0), k.shape[1], cache.storage.block_size, _TILE),
        )

    def attend(
        self,
        q: Tensor,
        attention: Attention,
        batch: Batch,
        cache: LayerCache,
        sinks: Tensor | None = None,
        selection: Selection | None = None,
    ) -> Tensor:
        if not len(q) or selection or cache.storage.group.latent_size:  # the kernel is dense, and wants values
            return super().attend(q, attention, batch, cache, sinks, selection)
        keys, values = cache.storage.slots[cache.layer]
        reach = batch.cache_indices, batch.last_visible, attention.window or _NO_WINDOW
        pages = batch.table_starts, cache.table, cache.storage.block_size
        return _attend(q, keys, values, attention, reach, pages, decoding=len(batch.logit_rows) == len(q), sinks=sinks)

    def full_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention: Attention,
        first: Tensor,
        last: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor:
        if bias is not None or attention.window:  # the kernel has neither for rows with no cache
            return super().full_attention(q, k, v, attention, first, last, bias)
        keys, values = (to_stored(each, attention.head_size).contiguous() for each in (k, v))
        return _attend(q, keys, values, attention, (first, last, 1), (None, None, 0), decoding=False)

    def _route(self, choices: Tensor, count: int) -> Callable[[Tensor, Sequence[Any]], Tensor]:
        choices, routes = choices.contiguous(), None
        if len(choices) > count:  # or else few rows share an expert, and grouping them would save little
            ranked = choices.sort()
            experts = torch.arange(count + 1, device=choices.device)
            routes = ranked.indices, torch.searchsorted(ranked.values, experts, out_int32=True)

        def routed(x: Tensor, weights: TorchMatrix) -> Tensor:
            if len(weights) > 1:
                raise ModelError("a layer's experts must be of one type, each with a multiple of 16 rows")
            out = x.new_empty(len(x), weights[0].shape[0] // count)
            if routes:
                linear.gemm(out, x, weights[0], routes=routes)
            else:
                linear.gemv(out, x, weights[0], choices=choices)
            return out

        return routed


def _along_rows(x: Tensor) -> tuple[int, int]:
    return len(x), ceil_div(x.shape[1], _TILE)


def _key_tiles(rows: int, dimensions: int, limit: int) -> tuple[int, int]:
    """The keys in a tile, and the stages. Shared memory holds queries, their weights, and each stage's keys and values.

    Loading one tile while another is used matters more than their size.
    """
    for least_stages in (2, 1):
        for keys in (64, 32, 16) if dimensions <= 128 else (32, 16):
            room = limit - 2 * rows * (dimensions + keys) - _SMALL_BUFFERS
            if (stages := stages_within(room, 2 * 2 * keys * dimensions)) >= least_stages:
                return keys, stages
    raise ModelError("this model's attention heads do not fit in the card's shared memory; use \"TORCH:CUDA\"")


def _attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    attention: Attention,
    reach: tuple[Tensor, Tensor, int],
    pages: tuple[Tensor | None, Tensor | None, int],
    decoding: bool,
    sinks: Tensor | None = None,
) -> Tensor:
    (anchors, lasts, window), (table_starts, block_table, block_size) = reach, pages
    count, (_, kv_heads, head) = len(q), keys.shape
    heads, dimensions = q.shape[1] // head, max(16, power_of_two(head))
    group = heads // kv_heads
    # A program keeps its rows' sums in registers, so wider heads leave room for fewer.
    rows = max(16 if decoding else min(64, 64 * 256 // dimensions), 16, power_of_two(group))
    tile_keys, stages = _key_tiles(rows, dimensions, shared_bytes(q.device))
    tokens = 1 if decoding else rows // group
    # A few decoding tokens would leave most of the card idle, so several programs share each one's keys.
    splits = min(_MOST_SPLITS, power_of_two(ceil_div(PROGRAMS, count * kv_heads))) if decoding else 1
    out = q.new_empty(q.shape)
    parts, log_sums = (
        (q.new_empty(count, heads, splits, head), q.new_empty(count, heads, splits)) if splits > 1 else (out, None)
    )
    flash.attend[ceil_div(count, tokens) if block_table is None else count, kv_heads, splits](
        *(parts, log_sums, q, keys, values, anchors, lasts, table_starts, block_table, sinks),
        *(q.stride(0), count, window, float(attention.scale), float(attention.softcap)),
        *(kv_heads, group, head, block_size, tokens, rows, dimensions, tile_keys),
        num_stages=stages,
    )
    if splits > 1:
        flash.merge[(count * heads,)](out, parts, log_sums, head, dimensions, splits)
    return out
