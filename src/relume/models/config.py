"""A decoder as data, whatever file it came from."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

from relume.backends.caches import KVGroup
from relume.backends.ops import Activation


@dataclass(frozen=True, slots=True)
class Rope:
    """A rotary position encoding, with its scaling already applied. The tuples have one entry a pair."""

    frequencies: tuple[float, ...]
    axes: tuple[int, ...]  # which of a token's three positions turns the pair
    scale: float = 1.0  # of cosines and sines
    long_frequencies: tuple[float, ...] = ()  # LongRoPE's, for a context of over `short_context` tokens
    short_context: int = 0


@dataclass(frozen=True, slots=True)
class Mixture:
    """A routed mixture of experts."""

    experts: int
    used: int
    renormalise: bool = True


@dataclass(frozen=True, slots=True)
class Layer:
    inner_width: int  # of the feed-forward network, or of each expert
    rope: int | None = 0  # an index into `DecoderConfig.ropes`
    window: int = 0  # of attention; 0 is no limit
    mixture: Mixture | None = None


@dataclass(frozen=True, slots=True)
class DecoderConfig:
    architecture: str
    vocab_size: int
    width: int
    context_length: int
    heads: int
    kv_heads: int
    head_size: int
    attention_scale: float
    norm_epsilon: float
    layers: tuple[Layer, ...]
    ropes: tuple[Rope, ...]
    norm: Literal["rms", "layer"] = "rms"
    activation: Activation = "silu"
    gated: bool = True
    learned_positions: bool = False
    head_norms: bool = False  # on each head's queries and keys
    post_norms: bool = False  # on each branch's result, before the residual sum
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0

    @property
    def cache_groups(self) -> list[KVGroup]:
        return [KVGroup(len(self.layers), self.kv_heads, self.head_size)]

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size

    def with_layers(self, **changes: list[Any]) -> Self:
        """A copy in which each named field of `Layer` takes its list's values, one a layer."""
        layers = tuple(
            replace(layer, **{name: values[index] for name, values in changes.items()})
            for index, layer in enumerate(self.layers)
        )
        return replace(self, layers=layers)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        layers = tuple(
            Layer(**{**layer, "mixture": layer["mixture"] and Mixture(**layer["mixture"])})
            for layer in fields["layers"]
        )
        ropes = tuple(
            Rope(**{**rope, **{name: tuple(rope[name]) for name in ("frequencies", "axes", "long_frequencies")}})
            for rope in fields["ropes"]
        )
        return cls(**{**fields, "layers": layers, "ropes": ropes})
