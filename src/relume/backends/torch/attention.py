"""Attention in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from relume.backends.ops import Attention, Batch, LayerCache, Selection

F16_MAX = 65504.0
_PIECE_VALUES = 1 << 26  # of scores or gathered keys, held at once


def to_stored(x: Tensor, head_size: int) -> Tensor:
    return torch.unflatten(x.clamp(-F16_MAX, F16_MAX).half(), 1, (-1, head_size))


def first_visible(batch: Batch, attention: Attention) -> Tensor:
    indices: Tensor = batch.cache_indices
    return (indices - (attention.window - 1)).clamp(min=0) if attention.window else torch.zeros_like(indices)


def within_window(first: Tensor, attention: Attention) -> Tensor:
    """For rows with no cache."""
    if not attention.window:
        return first
    return torch.maximum(first, torch.arange(len(first), device=first.device) - (attention.window - 1))


def attend_by_row(
    q: Tensor,
    attention: Attention,
    batch: Batch,
    cache: LayerCache,
    sinks: Tensor | None = None,
    selection: Selection | None = None,
) -> Tensor:
    """Each token gathers its own keys, as many as its window or its row of a rectangular block table has room for.

    It is for decoding steps, in which no token sees a later one.
    """
    keys, values = cache.storage.keys_and_values(cache.layer)
    first, last = first_visible(batch, attention)[:, None], batch.last_visible[:, None]
    length = cache.table.shape[1] * cache.storage.block_size
    if attention.window:
        length = min(length, attention.window)
    indices = first + torch.arange(length, dtype=torch.int32, device=q.device)
    # An unwritten slot may hold NaN, which no weight of 0 would remove, so the last key stands in for those.
    slots = cache.storage.locate(cache.table, batch.table_starts[:, None], torch.minimum(indices, last))
    visible = indices <= last
    if selection:
        notes = cache.storage.notes[cache.layer][_last_of_groups(slots, selection)]
        visible &= _chosen(selection.queries[:, None], notes, last, length, selection)[:, 0]
    pieces = [
        _attend(q[rows, None], keys[slots[rows]], values[slots[rows]], visible[rows, None], attention, sinks)
        for rows in _pieces(len(q), length * keys[0].numel())
    ]
    return torch.cat(pieces).flatten(0, 1)


def attend_by_sequence(
    q: Tensor,
    attention: Attention,
    batch: Batch,
    cache: LayerCache,
    sinks: Tensor | None = None,
    selection: Selection | None = None,
) -> Tensor:
    """The tokens of a sequence share one gathering of its keys. Reads the batch, so it cannot be captured."""
    keys, values = cache.storage.keys_and_values(cache.layer)
    first, last = first_visible(batch, attention), batch.last_visible
    starts, firsts, lasts = torch.stack([batch.table_starts, first, last]).tolist()
    edges = [row for row in range(len(q)) if not row or starts[row] != starts[row - 1]]
    pieces = []
    for rows in map(slice, edges, [*edges[1:], len(q)]):
        least = min(firsts[rows])
        indices = torch.arange(least, max(lasts[rows]) + 1, device=q.device)
        slots = cache.storage.locate(cache.table, batch.table_starts[rows.start], indices)
        span = first[rows] - least, last[rows] - least
        chosen = None
        if selection:
            notes = cache.storage.notes[cache.layer][_last_of_groups(slots, selection)]
            chosen = _chosen(selection.queries[None, rows], notes[None], last[None, rows], len(slots), selection)[0]
        pieces.append(attend(q[rows], keys[slots], values[slots], attention, *span, sinks, chosen))
    return torch.cat(pieces)


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    attention: Attention,
    first: Tensor,
    last: Tensor,
    sinks: Tensor | None = None,
    chosen: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Query i sees the stored keys `first[i]` to `last[i]`, or those of them that are `chosen[i]`."""
    indices = torch.arange(len(keys), device=q.device)
    pieces = []
    for rows in _pieces(len(q), len(keys) * q.shape[1] // attention.head_size):
        visible = (indices >= first[rows, None]) & (indices <= last[rows, None])
        if chosen is not None:
            visible &= chosen[rows]
        added = None
        if bias is not None:
            by_head = bias.view(q.shape[1] // attention.head_size, -1)
            places = indices - indices[rows, None] + by_head.shape[1] // 2
            added = by_head[:, places.clamp(0, by_head.shape[1] - 1)]
        pieces.append(_attend(q[None, rows], keys[None], values[None], visible[None], attention, sinks, added)[0])
    return torch.cat(pieces)


def _attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    attention: Attention,
    sinks: Tensor | None,
    added: Tensor | None = None,
) -> Tensor:
    # Sequences, queries, keys; KV heads, the query heads in a KV head's group, a head's dimensions.
    q = torch.unflatten(q, 2, (keys.shape[2], -1, attention.head_size))
    scores = torch.einsum("sqhgd,skhd->shgqk", q, keys.float()) * attention.scale
    if attention.softcap:
        scores = torch.tanh(scores / attention.softcap) * attention.softcap
    if added is not None:
        scores += added.view(scores.shape)
    weights = scores.masked_fill_(~visible[:, None, None], -torch.inf).softmax(-1)
    if sinks is not None:  # the share that the keys keep
        weights *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks.view(*scores.shape[1:3], 1, 1))
    return torch.einsum("shgqk,skhd->sqhgd", weights, values.float()).flatten(2)


def _last_of_groups(slots: Tensor, selection: Selection) -> Tensor:
    return slots[..., selection.group_size - 1 :: selection.group_size]


def _chosen(queries: Tensor, notes: Tensor, indices: Tensor, length: int, selection: Selection) -> Tensor:
    """Whether each query chooses each of `length` tokens. All start with a dimension for the sequences."""
    heads, keys = torch.unflatten(queries, 2, (-1, selection.head_size)), notes[..., : selection.head_size]
    scores = functional.pad(torch.einsum("sqhd,sgd->sqhg", heads, keys).relu().sum(2), (0, 1))
    groups = torch.arange(scores.shape[2], device=scores.device)
    not_whole = groups >= (indices[..., None] + 1) // selection.group_size
    best = scores.masked_fill(not_whole, -1).sort(dim=2, descending=True, stable=True).indices[..., : selection.groups]
    return not_whole.scatter(2, best, True).repeat_interleave(selection.group_size, dim=2)[..., :length]


def _pieces(rows: int, values_a_row: int) -> list[slice]:
    step = max(1, _PIECE_VALUES // values_a_row)
    return [slice(first, first + step) for first in range(0, rows, step)]
