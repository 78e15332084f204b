"""A layer in Nemotron-H's files is one block alone. Here a mixer and the feed-forward after it make a layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self, TypeAlias

from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.block import FeedForward, Mixer
from relume.models.blocks.experts import Experts
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.latent_experts import LatentExperts
from relume.models.blocks.mamba2 import Mamba2
from relume.models.blocks.router import Router
from relume.models.conventions import Convention, Taker
from relume.models.decoder import DecoderConfig
from relume.models.weights import Weights
from relume.types.errors import ModelError

Block: TypeAlias = SelfAttention | Mamba2 | Dense | Experts


class Pairs(NamedTuple):
    """Each list has an entry for each of our layers."""

    mixers: list[Mixer]
    feed_forwards: list[FeedForward | None]
    places: list[int]  # of the mixers among the file's layers

    def take(self, config: DecoderConfig, weights: Weights, convention: Convention) -> DecoderConfig:
        """As `take_decoder`."""
        config.take(_PairTaker(weights, convention, config.width, places=tuple(self.places)))
        return config


@dataclass(frozen=True, slots=True)
class _PairTaker(Taker):
    places: tuple[int, ...] = ()
    feed_forward_source: str = ""

    def layer(self, index: int) -> Self:
        own, following = (self.convention.layer.format(self.places[index] + step) for step in (0, 1))
        return replace(Taker.layer(self, index), source=own, feed_forward_source=following)

    def spell(self, source: str) -> str:
        prefix = self.feed_forward_source if source.startswith(("ffn_", "exp_")) else self.source
        return prefix + self.convention.spell(source)


def paired(blocks: Sequence[Block]) -> Pairs:
    pairs = Pairs([], [], [])
    for place, block in enumerate(blocks):
        if isinstance(block, SelfAttention | Mamba2):
            pairs.mixers.append(block)
            pairs.feed_forwards.append(None)
            pairs.places.append(place)
        elif pairs.feed_forwards and pairs.feed_forwards[-1] is None:
            pairs.feed_forwards[-1] = block
        else:
            raise ModelError(
                f"The model's layer {place} is a feed-forward with no attention or Mamba layer just before it, "
                "which Relume does not support; use another size of the model."
            )
    return pairs


def dense(inner_width: int) -> Dense:
    return Dense(inner_width, "relu_squared", gated=False)


def experts(
    count: int, used: int, inner_width: int, *, shared_width: int, latent_width: int, renormalise: bool, scale: float
) -> Experts:
    """A `latent_width` of 0 is none."""
    block = partial(LatentExperts, latent_width=latent_width) if latent_width else Experts
    router, shared = Router(sigmoid=True, preferences=True, scale=scale), dense(shared_width)
    return block(
        count, used, inner_width, "relu_squared", renormalise, shared, shared_has_gate=False, gated=False, router=router
    )
