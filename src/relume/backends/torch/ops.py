"""`Ops` in plain PyTorch, for any device. Activations are float32; a column of integers has one dimension."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from relume.backends.ops import (
    SOFTMAX,
    Activation,
    Adapting,
    Attention,
    Batch,
    DeltaRule,
    LayerCache,
    Scoring,
    Selection,
    StateSpace,
)
from relume.backends.torch import recurrent
from relume.backends.torch.adapters import TorchAdapterSlots
from relume.backends.torch.attention import attend, attend_by_row, attend_by_sequence, to_stored, within_window
from relume.backends.torch.products import multiply

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
    "relu_squared": lambda x: x.relu().square(),
    "identity": torch.clone,
    "signed_root": lambda x: x.abs().sqrt().copysign(x),
}


class TorchChoices(NamedTuple):
    ids: Tensor  # each row's experts, the best first
    multiply: Callable[[Tensor, Sequence[Any]], Tensor]  # takes a row for each choice, and a stack of experts


class TorchOps:
    """With `capturable`, no op reads a value back from the device or makes a shape that depends on one.

    Each row of a recurrent layer must then be a sequence of its own.
    """

    def __init__(self, capturable: bool) -> None:
        self._capturable = capturable

    def embed(self, table: Sequence[Any], ids: Tensor) -> Tensor:
        (rows,) = table
        return torch.index_select(rows, 0, ids).float()

    def linear(self, x: Tensor, weights: Sequence[Any], bias: Tensor | None = None) -> Tensor:
        (rows,) = weights
        return multiply(x, rows) if bias is None else multiply(x, rows).add_(bias)

    def adapt(self, product: Tensor, x: Tensor, name: str, adapting: Adapting) -> Tensor:
        assert isinstance(adapting.slots, TorchAdapterSlots)
        return adapting.slots.add_to(product, x, name, adapting.strengths)

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(widths), dim=1)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(torch.unflatten(x, 1, (-1, len(weight))), [len(weight)], weight, epsilon).flatten(1)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return functional.layer_norm(x, [len(weight)], weight, bias, epsilon)

    def activate(self, x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
        activated = _ACTIVATIONS[activation](x)
        return activated if times is None else activated.mul_(times)

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return torch.add(x, y, alpha=scale)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def scale_columns(self, x: Tensor, factors: Tensor | None, offsets: Tensor | None = None) -> Tensor:
        scaled = x if factors is None else x * factors
        return scaled if offsets is None else scaled + offsets

    def scale_parts(self, x: Tensor, factors: Tensor) -> Tensor:
        return (torch.unflatten(x, 1, (factors.shape[1], -1)) * factors[:, :, None]).flatten(1)

    def sum_parts(self, x: Tensor, parts: int) -> Tensor:
        return torch.unflatten(x, 1, (parts, -1)).sum(2)

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return x.clamp(low, high)

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        return (x / cap).tanh_().mul_(cap)

    def rope_table(self, positions: Tensor, frequencies: Tensor, axes: Tensor, scale: float = 1.0) -> Tensor:
        by_axis = positions[:, None] if positions.dim() == 1 else positions
        angles = by_axis.index_select(1, axes.int()) * frequencies
        table = torch.cat([angles.cos(), angles.sin()], dim=1)
        return table if scale == 1 else table.mul_(scale)

    def position_factors(self, indices: Tensor, period: int, growth: float) -> Tensor:
        return 1 + growth * torch.log1p((indices // period).float())[:, None]

    def rope(self, x: Tensor, table: Tensor, head_size: int) -> Tensor:
        cos, sin = table[:, None].chunk(2, dim=2)
        pairs = table.shape[1] // 2
        heads = torch.unflatten(x, 1, (-1, head_size))
        a, b, rest = torch.split(heads, [pairs, pairs, head_size - 2 * pairs], dim=2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2).flatten(1)

    def store_kv(self, k: Tensor, v: Tensor, batch: Batch, cache: LayerCache) -> None:
        slots = cache.storage.locate(cache.table, batch.table_starts, batch.cache_indices)
        for stored, new in zip(cache.storage.slots[cache.layer], (k, v), strict=False):  # latent keys go alone
            stored.index_copy_(0, slots, to_stored(new, stored.shape[2]))

    def attend(
        self,
        q: Tensor,
        attention: Attention,
        batch: Batch,
        cache: LayerCache,
        sinks: Tensor | None = None,
        selection: Selection | None = None,
    ) -> Tensor:
        if not len(q):
            return q[:, : q.shape[1] // attention.head_size * cache.storage.group.value_size]
        if selection:  # a choice covers no later token
            batch = batch._replace(last_visible=batch.cache_indices)
        return (attend_by_row if self._capturable else attend_by_sequence)(q, attention, batch, cache, sinks, selection)

    def store_notes(self, notes: Tensor, batch: Batch, cache: LayerCache, every: int = 1) -> None:
        stored = cache.storage.notes[cache.layer][:, : notes.shape[1]]
        slots = cache.storage.locate(cache.table, batch.table_starts, batch.cache_indices)
        stored[slots] = torch.where((batch.cache_indices[:, None] + 1) % every == 0, notes, stored[slots])

    def read_notes(self, batch: Batch, cache: LayerCache, back: int) -> Tensor:
        slots = cache.storage.locate(cache.table, batch.table_starts, (batch.cache_indices - back).clamp(min=0))
        return torch.index_select(cache.storage.notes[cache.layer], 0, slots)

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
        keys, values = to_stored(k, attention.head_size), to_stored(v, attention.head_size)
        return attend(q, keys, values, attention, within_window(first, attention), last, bias=bias)

    def causal_conv(
        self, x: Tensor, taps: Tensor, activation: Activation | None, cache: LayerCache, part: int
    ) -> Tensor:
        out = recurrent.causal_conv(x, taps, cache.storage.part(cache.layer, part), cache.table)
        return out if activation is None else self.activate(out, activation)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, rule: DeltaRule, cache: LayerCache, part: int
    ) -> Tensor:
        states, values = cache.storage.part(cache.layer, part), torch.unflatten(v, 1, (-1, rule.value_size))
        queries, keys = recurrent.unit_heads(q, rule) * rule.key_size**-0.5, recurrent.unit_heads(k, rule)
        tokens = cache.table, queries, keys, values, *recurrent.gates(a, b, rule)
        return self._recur(recurrent.delta_step, states, tokens, like=v)

    def state_space(
        self, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, space: StateSpace, cache: LayerCache, part: int
    ) -> Tensor:
        heads, steps = torch.unflatten(x, 1, (dt.shape[1], -1)), recurrent.step_sizes(dt, space)
        writes, reads = recurrent.for_each_head(b, space), recurrent.for_each_head(c, space)
        tokens = cache.table, heads * steps[:, :, None], writes, reads, torch.exp(space.rates * steps)
        read = self._recur(recurrent.space_step, cache.storage.part(cache.layer, part), tokens, like=x)
        skipped: Tensor = heads * space.skip[:, None]
        return read + skipped.flatten(1)

    def _recur(self, step: Callable[..., Tensor], states: Tensor, tokens: Sequence[Tensor], like: Tensor) -> Tensor:
        """Take `step` for each token of each sequence. The first of `tokens` is the table of slots."""
        if self._capturable:
            return step(states, *tokens)
        out = like.new_empty(like.shape)
        for rows in recurrent.waves(tokens[0]):
            out[rows] = step(states, *(each[rows] for each in tokens))
        return out

    def route(
        self, logits: Tensor, used: int, renormalise: bool, scoring: Scoring = SOFTMAX
    ) -> tuple[TorchChoices, Tensor]:
        scores = logits.sigmoid() if scoring.sigmoid else logits.softmax(1)
        ranked_by = logits if scoring.preference is None else scores + scoring.preference
        ids = ranked_by.sort(dim=1, descending=True, stable=True).indices[:, :used]  # ties go to the lowest id
        weights = scores.gather(1, ids)
        if renormalise:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)  # sigmoids can all be 0
        if scoring.factors is not None:
            weights = weights * scoring.factors[ids]
        return TorchChoices(ids, self._route(ids.flatten(), logits.shape[1])), weights

    def routed_linear(
        self, x: Tensor, stack: Sequence[Any], choices: TorchChoices, biases: Tensor | None = None
    ) -> Tensor:
        used = choices.ids.shape[1]
        inputs = torch.unflatten(x, 1, (-1, stack[0].shape[1])).expand(-1, used, -1)
        out = choices.multiply(inputs.flatten(0, 1), stack)
        if biases is not None:
            out = out + biases.view(-1, out.shape[1])[choices.ids.flatten()]
        return out.reshape(len(x), used * out.shape[1])

    def head_linear(self, x: Tensor, stack: Sequence[Any], heads: int) -> Tensor:
        ids = torch.arange(heads, device=x.device).expand(len(x), -1)
        return self.routed_linear(x, stack, TorchChoices(ids, self._route(ids.flatten(), heads)))

    def mix(self, outputs: Tensor, weights: Tensor) -> Tensor:
        return (torch.unflatten(outputs, 1, (weights.shape[1], -1)) * weights[:, :, None]).sum(1)

    def _route(self, choices: Tensor, count: int) -> Callable[[Tensor, Sequence[Any]], Tensor]:
        """Gives a function that multiplies row i by the part of a matrix that belongs to expert `choices[i]`."""

        def by_row(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
            stack = torch.unflatten(weights[0], 0, (count, -1))
            # Each row gets a copy of its expert; `count` at a time, the copies are no larger than the stack.
            pieces = zip(torch.split(choices, count), torch.split(x[:, None], count), strict=True)
            return torch.cat([multiply(rows, stack[chosen]) for chosen, rows in pieces]).squeeze(1)

        if self._capturable:
            return by_row
        order, sizes = choices.argsort(), torch.bincount(choices, minlength=count).tolist()

        def by_expert(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
            pieces = zip(torch.split(x[order], sizes), weights[0].chunk(count), strict=True)
            out = torch.cat([multiply(rows, expert) for rows, expert in pieces if len(rows) or not len(x)])
            return torch.empty_like(out).index_copy_(0, order, out)

        return by_expert

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        if x.dim() == 1:
            return x.index_select(0, indices)
        side_by_side = indices.shape[1] if indices.dim() == 2 else 1
        return x.index_select(0, indices.flatten()).view(len(indices), side_by_side * x.shape[1])

    def put_rows(self, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
        return x.index_copy(0, indices.long(), rows)
