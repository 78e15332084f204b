"""Random recurrent layers, and a way to run them over slots that start out as NaN."""

from dataclasses import dataclass

import numpy as np

from relume.backends.caches import StateGroup
from relume.backends.ops import DeltaRule, LayerCache, StateSpace

FRESH = -1


@dataclass
class Conv:
    width: int
    count: int
    activation: str | None

    def __post_init__(self):
        self.taps = np.random.default_rng(1).standard_normal((self.count, self.width), np.float32)
        self.state_size = (self.count - 1) * self.width

    def apply(self, ops, backend, x, cache, part):
        return ops.causal_conv(x, backend.vector(self.taps), self.activation, cache, part)


@dataclass
class Delta:
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    tiled: bool = False

    def __post_init__(self):
        rng = np.random.default_rng(1)
        self.rates = -np.exp(rng.uniform(-5, 1, self.heads)).astype(np.float32)
        self.dt_bias = 3 * rng.standard_normal(self.heads, np.float32)
        keys = self.key_heads * self.key_size
        self.widths = [keys, keys, self.heads * self.value_size, self.heads, self.heads]  # of q, k, v, a and b
        self.width, self.state_size = sum(self.widths), self.heads * self.key_size * self.value_size

    def apply(self, ops, backend, x, cache, part):
        vectors = backend.vector(self.rates), backend.vector(self.dt_bias)
        rule = DeltaRule(self.key_size, self.value_size, *vectors, self.tiled)
        return ops.delta_rule(*ops.split(x, self.widths), rule, cache, part)


@dataclass
class Mamba:
    groups: int
    heads: int
    head_size: int
    size: int  # of the state, for each column of a head
    least_step: float = 0.0

    def __post_init__(self):
        rng = np.random.default_rng(1)
        self.rates = -np.exp(rng.uniform(-5, 1, self.heads)).astype(np.float32)
        self.dt_bias, self.skip = rng.standard_normal((2, self.heads), np.float32)
        inner, by_group = self.heads * self.head_size, self.groups * self.size
        self.widths = [inner, by_group, by_group, self.heads]  # of x, b, c and dt
        self.width, self.state_size = sum(self.widths), inner * self.size

    def apply(self, ops, backend, x, cache, part):
        space = StateSpace(self.size, *map(backend.vector, (self.rates, self.dt_bias, self.skip)), self.least_step)
        return ops.state_space(*ops.split(x, self.widths), space, cache, part)

    def in_float64(self, tokens):
        """Not as a recurrence: each output is a sum over the earlier tokens, as in attention."""
        x, b, c, dt = np.split(tokens.astype(np.float64), np.cumsum(self.widths)[:-1], axis=1)
        x = x.reshape(len(tokens), self.heads, -1)
        b, c = (each.reshape(len(tokens), self.groups, -1).repeat(self.heads // self.groups, 1) for each in (b, c))
        steps = np.maximum(np.logaddexp(0, dt + self.dt_bias), self.least_step)
        faded = np.cumsum(steps * self.rates, axis=0).T
        decays = np.tril(np.exp(np.tril(faded[:, :, None] - faded[:, None])))
        weights = np.einsum("ths,uhs->htu", c, b) * decays * steps.T[:, None]
        return (np.einsum("htu,uhv->thv", weights, x) + x * self.skip[:, None]).reshape(len(tokens), -1)


LAYERS = {
    "conv": Conv(1100, 4, "silu"),
    "conv of 3 taps": Conv(21, 3, None),
    "conv of 2 taps": Conv(32, 2, "gelu"),
    "delta of 128": Delta(1, 2, 128, 128),
    "delta, grouped": Delta(2, 6, 24, 16),
    "delta, tiled": Delta(2, 6, 16, 56, tiled=True),
    "delta, many small heads": Delta(9, 18, 5, 7),
    "mamba of 64": Mamba(1, 2, 64, 128),
    "mamba of 80, grouped": Mamba(2, 6, 80, 16, least_step=0.3),
    "mamba, many small heads": Mamba(9, 18, 7, 5),
    "mamba of 150": Mamba(1, 1, 150, 3),
}


def tokens_for(layer, rng, count):
    return rng.standard_normal((count, layer.width), np.float32)


def chain(source, *targets):
    """The slots of a sequence's rows, which start from `source` and write these."""
    return np.array([[source, *targets[:-1]], targets], np.int32).T


class Slots:
    """A layer's state as the middle part of the second of three layers, so that a stray write shows."""

    def __init__(self, backend, layer, count=8):
        self._backend, self._layer = backend, layer
        self.cache = backend.cache(StateGroup(3, (5, layer.state_size, 3)), count, 16)
        self.values = self.cache.slots if hasattr(self.cache, "slots") else self.cache.blocks.view(np.float32)
        self.values[:] = np.nan

    def forward(self, ops, x, table):
        return self._layer.apply(ops, self._backend, x, LayerCache(self.cache, 1, table), 1)

    def run(self, *sequences):
        """One pass. Each sequence is its tokens and their slots, and gets its outputs."""
        inputs = [np.concatenate(parts) for parts in zip(*sequences, strict=True)]
        out = self._backend.run(self.forward, inputs)
        return np.split(out, np.cumsum([len(tokens) for tokens, _ in sequences])[:-1])


def from_scratch(backend, layer, tokens):
    return Slots(backend, layer, 1).run((tokens, chain(FRESH, *[0] * len(tokens))))[0]


def through_snapshots(backend, layer, rng):
    """Forks, drafts and snapshots. Yields outputs, each with all the tokens that led to it."""
    slots = Slots(backend, layer)
    prompt, other, a, b, c = (tokens_for(layer, rng, count) for count in (9, 2, 3, 1, 4))
    # Slots 1 and 2 keep the prompt after 1 and 7 tokens. Slot 5 is written twice.
    first, second = slots.run((prompt, chain(FRESH, 1, 5, 2, 2, 2, 2, 2, 5, 5)), (other, chain(FRESH, 3, 3)))
    yield from [(first, [prompt]), (second, [other])]
    # Two forks of one slot, and drafts, whose first token updates its slot in place.
    first, second, third = slots.run((a, chain(2, 4, 4, 4)), (b, chain(2, 0)), (a, chain(5, 5, 6, 7)))
    yield from [(first, [prompt[:7], a]), (second, [prompt[:7], b]), (third, [prompt, a])]
    held = [
        [prompt[:7], b],
        [prompt[:1]],
        [prompt[:7]],
        [other],
        [prompt[:7], a],
        [prompt, a[:1]],
        [prompt, a[:2]],
        [prompt, a],
    ]
    outputs = slots.run(*[(c, chain(slot, *[slot] * len(c))) for slot in range(len(held))])
    yield from [(output, [*before, c]) for output, before in zip(outputs, held, strict=True)]
