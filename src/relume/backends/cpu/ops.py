"""`Ops` as calls of the native kernels. Kernels trust their arguments, so shapes are checked here."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from relume.backends.cpu.operands import VALUE_BYTES, CpuKVCache, CpuMatrix, CpuRows, CpuVector, layer_bytes
from relume.backends.cpu.packing import PANEL_ROWS
from relume.backends.cpu.recording import Recording
from relume.backends.ops import Activation, Attention, Batch, Experts
from relume.types.errors import ModelError

NO_ROWS = (0, 0, 0, 0)


def _require(fits: bool, op: str) -> None:
    if not fits:
        raise ModelError(f"the model's shapes do not fit together in {op}")


def _alike(x: CpuRows, y: CpuRows) -> bool:
    return (x.width, x.count.capacity) == (y.width, y.count.capacity)


class CpuOps:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._call = recording, recording.call

    def _map(self, kernel: str, x: CpuRows, *arguments: int | float | CpuRows) -> CpuRows:
        """Call a kernel whose output has the shape of `x`."""
        out = self._recording.rows(x.count, x.width)
        self._call(kernel, out, x, *arguments)
        return out

    def embed(self, table: CpuMatrix, ids: CpuRows) -> CpuRows:
        self._recording.keep(table)
        out = self._recording.rows(ids.count, table.columns)
        for run in table.runs:
            self._call(f"embed {run.type.name}", out, ids, *run.words, run.first_row)
        return out

    def linear(self, x: CpuRows, weights: CpuMatrix, bias: CpuVector | None = None) -> CpuRows:
        _require(x.width == weights.columns and (bias is None or len(bias) == weights.rows), "linear")
        self._recording.keep(weights, bias)
        out = self._recording.rows(x.count, weights.rows)
        for run in weights.runs:
            run_bias = 0 if bias is None else bias.address + run.first_row * VALUE_BYTES
            self._call(f"linear {run.type.name}", out.columns(run.first_row, run.rows), x, *run.words, run_bias)
        return out

    def split(self, x: CpuRows, widths: Sequence[int]) -> Sequence[CpuRows]:
        _require(sum(widths) == x.width and min(widths) > 0, "split")
        return [x.columns(end - width, width) for end, width in zip(accumulate(widths), widths, strict=True)]

    def rms_norm(self, x: CpuRows, weight: CpuVector, epsilon: float) -> CpuRows:
        _require(len(weight) > 0 and x.width % len(weight) == 0, "rms_norm")
        self._recording.keep(weight)
        return self._map("rms_norm", x, weight.address, len(weight), float(epsilon))

    def layer_norm(self, x: CpuRows, weight: CpuVector, bias: CpuVector, epsilon: float) -> CpuRows:
        _require(x.width == len(weight) == len(bias), "layer_norm")
        self._recording.keep(weight, bias)
        return self._map("layer_norm", x, weight.address, bias.address, float(epsilon))

    def activate(self, x: CpuRows, activation: Activation, times: CpuRows | None = None) -> CpuRows:
        _require(times is None or _alike(x, times), activation)
        return self._map(activation, x, *(times.words if times else NO_ROWS))

    def add(self, x: CpuRows, y: CpuRows, scale: float = 1.0) -> CpuRows:
        _require(_alike(x, y), "add")
        return self._map("add", x, y, float(scale))

    def scale(self, x: CpuRows, factor: float) -> CpuRows:
        return self._map("scale", x, float(factor))

    def softcap(self, x: CpuRows, cap: float) -> CpuRows:
        return self._map("softcap", x, float(cap))

    def rope_table(self, positions: CpuRows, frequencies: CpuVector, axes: CpuVector, scale: float = 1.0) -> CpuRows:
        known_axes = set(axes.values.tolist()) <= set(range(positions.width))
        _require(len(axes) == len(frequencies) > 0 and known_axes, "rope_table")
        self._recording.keep(frequencies, axes)
        out = self._recording.rows(positions.count, 2 * len(frequencies))
        self._call("rope_table", out, positions, frequencies.address, axes.address, float(scale))
        return out

    def rope(self, x: CpuRows, table: CpuRows, head_size: int) -> CpuRows:
        same_rows = x.count.capacity == table.count.capacity
        _require(same_rows and table.width <= head_size and x.width % head_size == 0, "rope")
        return self._map("rope", x, table, head_size)

    def paged_attention(
        self, q: CpuRows, k: CpuRows, v: CpuRows, attention: Attention, batch: Batch, cache: CpuKVCache, layer: int
    ) -> CpuRows:
        shape = cache.shape
        heads_fit = attention.head_size == shape.head_size and k.width == shape.kv_heads * shape.head_size
        _require(heads_fit and 0 <= layer < shape.layers, "attention")
        self._recording.keep(cache)
        pages = (*cache.layer_words(layer), batch.table_starts, batch.block_table)
        return self._attend(q, k, v, attention, pages, batch.cache_indices, self._recording.zeros, batch.last_visible)

    def full_attention(
        self, q: CpuRows, k: CpuRows, v: CpuRows, attention: Attention, first: CpuRows, last: CpuRows
    ) -> CpuRows:
        """The rows are one sequence in a cache of one block."""
        rows, size, zeros = q.count.capacity, attention.head_size, self._recording.zeros
        _require(k.width % size == 0 and first.count.capacity == last.count.capacity == rows, "attention")
        block = self._recording.allocate(layer_bytes(k.width // size, size, rows))
        pages = (block.address, 0, rows, k.width // size, size, zeros, zeros)
        indices = self._recording.constant(np.arange(rows, dtype=np.int32))
        return self._attend(q, k, v, attention, pages, indices, first, last)

    def _attend(
        self,
        q: CpuRows,
        k: CpuRows,
        v: CpuRows,
        attention: Attention,
        pages: Sequence[int | CpuRows],
        indices: CpuRows,
        first: CpuRows,
        last: CpuRows,
    ) -> CpuRows:
        _require(_alike(k, v) and q.width % k.width == 0 and 0 <= attention.window < 2**31, "attention")
        self._call("store_kv", *pages, k, v, indices)
        out = self._recording.rows(q.count, q.width)
        settings = attention.window, float(attention.scale), float(attention.softcap)
        self._call("attention", *pages, out, q, indices, first, last, *settings)
        return out

    def experts(self, x: CpuRows, router_logits: CpuRows, experts: Experts) -> CpuRows:
        count, used = router_logits.width, experts.used
        chained = x.width == experts.gate.columns == experts.up.columns and 0 < used <= count
        _require(chained and experts.gate.rows == experts.up.rows == count * experts.down.columns, "experts")
        choices, weights = self._recording.rows(x.count, used), self._recording.rows(x.count, used)
        self._call("route", choices, weights, router_logits, int(experts.renormalise))
        gate, up = (self._routed(x, matrix, count, choices) for matrix in (experts.gate, experts.up))
        outputs = self._routed(self.activate(gate, experts.activation, up), experts.down, count, choices)
        out = self._recording.rows(x.count, outputs.width // used)
        self._call("mix", out, outputs, weights)
        return out

    def _routed(self, x: CpuRows, stack: CpuMatrix, count: int, choices: CpuRows) -> CpuRows:
        _require(len(stack.runs) == 1 and stack.rows % (count * PANEL_ROWS) == 0, "experts")
        self._recording.keep(stack)
        run, rows = stack.runs[0], stack.rows // count
        out = self._recording.rows(x.count, choices.width * rows)
        self._call(f"experts {run.type.name}", out, x, run.address, rows, run.columns, count, choices)
        return out

    def take_rows(self, x: CpuRows, indices: CpuRows) -> CpuRows:
        out = self._recording.rows(indices.count, indices.width * x.width)
        self._call("take_rows", out, x, indices)
        return out

    def put_rows(self, x: CpuRows, indices: CpuRows, rows: CpuRows) -> CpuRows:
        _require(rows.width == x.width and rows.count.capacity == indices.count.capacity, "put_rows")
        out = self.scale(x, 1.0)
        self._call("put_rows", out, rows, indices)
        return out
