"""Recurrent layers in plain PyTorch. `states` has a row for each slot, and `slots` is a state group's table."""

import torch
from torch import Tensor
from torch.nn import functional

from relume.backends.ops import DeltaRule, StateSpace

_NORM_EPSILON = 1e-6


def _read(states: Tensor, slots: Tensor) -> Tensor:
    """A copy of the state that each row reads."""
    sources = slots[:, 0]
    return states.index_select(0, sources.clamp(min=0)).masked_fill_(sources[:, None] < 0, 0)


def _continues(slots: Tensor) -> Tensor:
    """Whether each row reads what the row before it writes."""
    return functional.pad(slots[1:, 0] == slots[:-1, 1], (1, 0))


def causal_conv(x: Tensor, taps: Tensor, states: Tensor, slots: Tensor) -> Tensor:
    """All rows at once, and with no value read back from the device."""
    taps = taps.view(-1, x.shape[1])
    stored, continues = _read(states, slots).view(len(x), len(taps) - 1, x.shape[1]), _continues(slots)[:, None]
    inputs = [x]  # each row's own, then those of one token earlier, and so on
    for tap in reversed(range(len(taps) - 1)):
        inputs.append(torch.where(continues, inputs[-1].roll(1, 0), stored[:, tap]))
    window = torch.stack(inputs[::-1], dim=1)
    # A device writes rows in any order, so all that share a slot write what the last of them has.
    targets, rows = slots[:, 1].long(), torch.arange(len(x), device=x.device)
    last_writers = ((targets[:, None] == targets) * rows).amax(1)
    states.index_copy_(0, targets, window[last_writers, 1:].flatten(1))
    return (window * taps).sum(1)


def waves(slots: Tensor) -> list[Tensor]:
    """The first rows of all sequences, then their second rows, and so on. It reads the table, so cannot be captured."""
    rows = torch.arange(len(slots), device=slots.device)
    depths = rows - rows.masked_fill(_continues(slots), 0).cummax(0).values
    return list(torch.split(depths.argsort(), torch.bincount(depths).tolist()))


def gates(a: Tensor, b: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor]:
    """The decay and the strength of each row and value head."""
    return torch.exp(rule.rates * functional.softplus(a + rule.dt_bias)), b.sigmoid()


def unit_heads(x: Tensor, rule: DeltaRule) -> Tensor:
    """Queries or keys of length one, as (rows, value heads, key size)."""
    heads = torch.unflatten(x, 1, (-1, rule.key_size))
    heads = heads * torch.rsqrt(heads.square().sum(2, keepdim=True) + _NORM_EPSILON)
    copies = len(rule.rates) // heads.shape[1]
    return heads.repeat(1, copies, 1) if rule.tiled else heads.repeat_interleave(copies, dim=1)


def delta_step(
    states: Tensor, slots: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor
) -> Tensor:
    """One token of each of several sequences. `q`, `k` and `v` are (rows, value heads, size)."""
    state = _read(states, slots).view(*k.shape, v.shape[2]).mul_(decay[:, :, None, None])
    delta = (v[:, :, None] - k[:, :, None] @ state) * strength[:, :, None, None]
    state.addcmul_(k[:, :, :, None], delta)
    states.index_copy_(0, slots[:, 1].long(), state.flatten(1))
    return (q[:, :, None] @ state).flatten(1)


def step_sizes(dt: Tensor, space: StateSpace) -> Tensor:
    return functional.softplus(dt + space.dt_bias).clamp(min=space.least_step)


def for_each_head(by_group: Tensor, space: StateSpace) -> Tensor:
    """As (rows, heads, state size)."""
    groups = torch.unflatten(by_group, 1, (-1, space.state_size))
    return groups.repeat_interleave(len(space.rates) // groups.shape[1], dim=1)


def space_step(states: Tensor, slots: Tensor, inputs: Tensor, writes: Tensor, reads: Tensor, decay: Tensor) -> Tensor:
    """One token of each of several sequences. All but `decay` are (rows, heads, size)."""
    state = _read(states, slots).view(*writes.shape, inputs.shape[2]).mul_(decay[:, :, None, None])
    state.addcmul_(writes[:, :, :, None], inputs[:, :, None])
    states.index_copy_(0, slots[:, 1].long(), state.flatten(1))
    return (reads[:, :, None] @ state).flatten(1)
