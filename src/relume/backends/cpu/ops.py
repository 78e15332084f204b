"""`Ops` as calls of the native kernels."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from relume.backends.adapters import ADAPTER_SLOTS
from relume.backends.cpu.adapters import CpuAdapterSlots
from relume.backends.cpu.attention_ops import AttentionOps
from relume.backends.cpu.calls import NO_ROWS, require
from relume.backends.cpu.operands import VALUE_BYTES, CpuChoices, CpuMatrix, CpuRows, CpuVector
from relume.backends.cpu.packing import PANEL_ROWS
from relume.backends.cpu.storage import CpuStateCache
from relume.backends.ops import SOFTMAX, Activation, Adapting, DeltaRule, LayerCache, Scoring, StateSpace

_MOST_TAPS = 16  # as in csrc/kernels/causal_conv.h


class CpuOps(AttentionOps):
    def embed(self, table: CpuMatrix, ids: CpuRows) -> CpuRows:
        self._recording.keep(table)
        out = self._recording.rows(ids.count, table.columns)
        for run in table.runs:
            self._call(f"embed {run.type.name}", out, ids, *run.words, run.first_row)
        return out

    def linear(self, x: CpuRows, weights: CpuMatrix, bias: CpuVector | None = None) -> CpuRows:
        require(x.width == weights.columns and (bias is None or len(bias) == weights.rows), "linear")
        self._recording.keep(weights, bias)
        out = self._recording.rows(x.count, weights.rows)
        for run in weights.runs:
            run_bias = 0 if bias is None else bias.address + run.first_row * VALUE_BYTES
            own, tuning = out.columns(run.first_row, run.rows), self._recording.processor.tuning
            self._call(f"linear {run.type.name}", own, x, *run.words, run_bias, *tuning)
        return out

    def adapt(self, product: CpuRows, x: CpuRows, name: str, adapting: Adapting) -> CpuRows:
        slots, strengths = adapting
        assert isinstance(slots, CpuAdapterSlots)
        require(strengths.width == ADAPTER_SLOTS and self._same_rows(product, x, strengths), "an adapter")
        require(product.first == 0 and product.stride % PANEL_ROWS == 0, "an adapter")
        self._recording.keep(slots)
        self._call("add_low_rank", product, x, strengths, slots.address(name, product.width, x.width))
        return product

    def split(self, x: CpuRows, widths: Sequence[int]) -> Sequence[CpuRows]:
        require(sum(widths) == x.width and min(widths) > 0, "split")
        return [x.columns(end - width, width) for end, width in zip(accumulate(widths), widths, strict=True)]

    def join(self, parts: Sequence[CpuRows]) -> CpuRows:
        require(self._same_rows(*parts), "join")
        out = self._recording.rows(parts[0].count, sum(part.width for part in parts))
        for place, part in zip(self.split(out, [part.width for part in parts]), parts, strict=True):
            self._call("scale", place, part, 1.0)
        return out

    def rms_norm(self, x: CpuRows, weight: CpuVector, epsilon: float) -> CpuRows:
        require(len(weight) > 0 and x.width % len(weight) == 0, "rms_norm")
        self._recording.keep(weight)
        return self._map("rms_norm", x, weight.address, len(weight), float(epsilon))

    def layer_norm(self, x: CpuRows, weight: CpuVector, bias: CpuVector, epsilon: float) -> CpuRows:
        require(x.width == len(weight) == len(bias), "layer_norm")
        self._recording.keep(weight, bias)
        return self._map("layer_norm", x, weight.address, bias.address, float(epsilon))

    def activate(self, x: CpuRows, activation: Activation, times: CpuRows | None = None) -> CpuRows:
        require(times is None or self._alike(x, times), activation)
        return self._map(activation, x, *(times.words if times else NO_ROWS))

    def add(self, x: CpuRows, y: CpuRows, scale: float = 1.0) -> CpuRows:
        require(self._alike(x, y), "add")
        return self._map("add", x, y, float(scale))

    def scale(self, x: CpuRows, factor: float) -> CpuRows:
        return self._map("scale", x, float(factor))

    def scale_columns(self, x: CpuRows, factors: CpuVector | None, offsets: CpuVector | None = None) -> CpuRows:
        vectors = (self._address(vector, x.width, "scale_columns") for vector in (factors, offsets))
        return self._map("scale_columns", x, *vectors)

    def scale_parts(self, x: CpuRows, factors: CpuRows) -> CpuRows:
        require(x.width % factors.width == 0 and self._same_rows(x, factors), "scale_parts")
        return self._map("scale_parts", x, factors)

    def sum_parts(self, x: CpuRows, parts: int) -> CpuRows:
        require(parts > 0 and x.width % parts == 0, "sum_parts")
        out = self._recording.rows(x.count, parts)
        self._call("sum_parts", out, x)
        return out

    def clamp(self, x: CpuRows, low: float, high: float) -> CpuRows:
        return self._map("clamp", x, float(low), float(high))

    def softcap(self, x: CpuRows, cap: float) -> CpuRows:
        return self._map("softcap", x, float(cap))

    def rope_table(self, positions: CpuRows, frequencies: CpuVector, axes: CpuVector, scale: float = 1.0) -> CpuRows:
        known_axes = set(axes.values.tolist()) <= set(range(positions.width))
        require(len(axes) == len(frequencies) > 0 and known_axes, "rope_table")
        self._recording.keep(frequencies, axes)
        out = self._recording.rows(positions.count, 2 * len(frequencies))
        self._call("rope_table", out, positions, frequencies.address, axes.address, float(scale))
        return out

    def position_factors(self, indices: CpuRows, period: int, growth: float) -> CpuRows:
        require(period > 0, "position_factors")
        out = self._recording.rows(indices.count, 1)
        self._call("position_factors", out, indices, period, float(growth))
        return out

    def rope(self, x: CpuRows, table: CpuRows, head_size: int) -> CpuRows:
        require(self._same_rows(x, table) and table.width <= head_size and x.width % head_size == 0, "rope")
        return self._map("rope", x, table, head_size)

    def causal_conv(
        self, x: CpuRows, taps: CpuVector, activation: Activation | None, cache: LayerCache, part: int
    ) -> CpuRows:
        require(0 < len(taps) <= _MOST_TAPS * x.width and len(taps) % x.width == 0, "causal_conv")
        self._recording.keep(taps)
        states, out = self._states(x, cache, part, len(taps) - x.width), self._recording.rows(x.count, x.width)
        kernel = "causal_conv silu" if activation == "silu" else "causal_conv"
        self._call(kernel, *states, out, x, taps.address, len(taps) // x.width)
        return out if activation is None or activation == "silu" else self.activate(out, activation)

    def delta_rule(
        self, q: CpuRows, k: CpuRows, v: CpuRows, a: CpuRows, b: CpuRows, rule: DeltaRule, cache: LayerCache, part: int
    ) -> CpuRows:
        heads = len(rule.rates)
        values_fit = a.width == b.width == len(rule.dt_bias) == heads and v.width == heads * rule.value_size
        keys_fit = rule.key_size > 0 and k.width % rule.key_size == 0 and heads * rule.key_size % k.width == 0
        require(values_fit and keys_fit and q.width == k.width and self._same_rows(v, q, k, a, b), "delta_rule")
        self._recording.keep(rule)
        states, out = self._states(v, cache, part, rule.key_size * v.width), self._recording.rows(v.count, v.width)
        constants = rule.rates.address, rule.dt_bias.address, rule.key_size, rule.value_size, int(rule.tiled)
        self._call("delta_rule", *states, out, q, k, v, a, b, *constants)
        return out

    def state_space(
        self, x: CpuRows, b: CpuRows, c: CpuRows, dt: CpuRows, space: StateSpace, cache: LayerCache, part: int
    ) -> CpuRows:
        heads, size = dt.width, space.state_size
        groups_fit = size > 0 and b.width % size == 0 and heads * size % b.width == 0 and self._alike(b, c)
        require(groups_fit and x.width % heads == 0 and self._same_rows(x, b, dt), "state_space")
        vectors = [self._address(vector, heads, "state_space") for vector in (space.rates, space.dt_bias, space.skip)]
        states, out = self._states(x, cache, part, size * x.width), self._recording.rows(x.count, x.width)
        self._call("state_space", *states, out, x, b, c, dt, *vectors, size, float(space.least_step))
        return out

    def _states(self, x: CpuRows, cache: LayerCache, part: int, size: int) -> Sequence[int | CpuRows]:
        storage: CpuStateCache = cache.storage
        sizes = storage.group.sizes
        is_there = 0 <= cache.layer < storage.group.layers and 0 <= part < len(sizes) and sizes[part] == size
        require(is_there and cache.table.width == 2 and self._same_rows(x, cache.table), "a recurrent layer's state")
        self._recording.keep(storage)
        return *storage.part_words(cache.layer, part), cache.table

    def route(
        self, logits: CpuRows, used: int, renormalise: bool, scoring: Scoring = SOFTMAX
    ) -> tuple[CpuChoices, CpuRows]:
        require(0 < used <= logits.width and (scoring.sigmoid or scoring.preference is None), "route")
        scores = self.activate(logits, "sigmoid") if scoring.sigmoid else logits
        ranked_by = logits if scoring.preference is None else self.scale_columns(scores, None, scoring.preference)
        factors = self._address(scoring.factors, logits.width, "route")
        ids, weights = self._recording.rows(logits.count, used), self._recording.rows(logits.count, used)
        self._call("route", ids, weights, scores, ranked_by, int(not scoring.sigmoid), int(renormalise), factors)
        return CpuChoices(ids, logits.width), weights

    def routed_linear(
        self, x: CpuRows, stack: CpuMatrix, choices: CpuChoices, biases: CpuVector | None = None
    ) -> CpuRows:
        ids, experts = choices
        inputs_fit = x.width in (stack.columns, ids.width * stack.columns) and self._same_rows(x, ids)
        require(inputs_fit and len(stack.runs) == 1 and stack.rows % (experts * PANEL_ROWS) == 0, "experts")
        self._recording.keep(stack)
        run, rows = stack.runs[0], stack.rows // experts
        out = self._recording.rows(x.count, ids.width * rows)
        tuning = self._recording.processor.tuning
        self._call(f"experts {run.type.name}", out, x, *run.first(rows).words, experts, ids, *tuning)
        if biases is not None:
            self._call("add_expert_biases", out, ids, self._address(biases, stack.rows, "experts"))
        return out

    def head_linear(self, x: CpuRows, stack: CpuMatrix, heads: int) -> CpuRows:
        require(x.width == heads * stack.columns, "head_linear")
        in_order = self._recording.constant(np.arange(heads, dtype=np.int32))
        for_every_row = replace(in_order, count=x.count, stride=0, width=heads)
        return self.routed_linear(x, stack, CpuChoices(for_every_row, heads))

    def mix(self, outputs: CpuRows, weights: CpuRows) -> CpuRows:
        require(outputs.width % weights.width == 0 and self._same_rows(outputs, weights), "mix")
        out = self._recording.rows(outputs.count, outputs.width // weights.width)
        self._call("mix", out, outputs, weights)
        return out

    def take_rows(self, x: CpuRows, indices: CpuRows) -> CpuRows:
        out = self._recording.rows(indices.count, indices.width * x.width)
        self._call("take_rows", out, x, indices)
        return out

    def put_rows(self, x: CpuRows, indices: CpuRows, rows: CpuRows) -> CpuRows:
        require(rows.width == x.width and self._same_rows(rows, indices), "put_rows")
        out = self.scale(x, 1.0)
        self._call("put_rows", out, rows, indices)
        return out
