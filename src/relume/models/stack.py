"""The layers of a model: a decoder's, or a vision tower's."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, Any, Self

from relume.backends.caches import CacheGroup, KVGroup, KVPrecision
from relume.backends.ops import Batch, Cache, LayerCache, Rows
from relume.models.blocks.block import Context, FeedForward, Mixer, Scope, Span
from relume.models.blocks.norm import Norm
from relume.models.blocks.rope import Rope

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class Layer:
    """Two branches, each of which reads the normed rows and adds its result to them."""

    mixer: Mixer
    feed_forward: FeedForward
    norm: Norm
    branch_norm: Norm | None = None  # on each branch's result
    branch_scale: float = 1.0

    def take(self, take: "Taker") -> None:
        self.norm.take(take, "mixer_norm", "attn_norm")
        self.mixer.take(take)
        self.norm.take(take, "feed_forward_norm", "ffn_norm")
        self.feed_forward.take(take)
        if self.branch_norm:
            self.branch_norm.take(take, "post_mixer_norm", "post_attention_norm")
            self.branch_norm.take(take, "post_feed_forward_norm", "post_ffw_norm")

    def forward(self, scope: Scope, x: Rows, context: Context, wanted: Rows | None = None) -> Rows:
        """With `wanted`, only those rows go on once the tokens are mixed."""
        mixed = self.mixer.mix(scope, self.norm.forward(scope, x, "mixer_norm"), context)
        if wanted is not None:
            x, mixed = scope.ops.take_rows(x, wanted), scope.ops.take_rows(mixed, wanted)
        x = self._join(scope, x, self.mixer.project(scope, mixed), "post_mixer_norm")
        fed = self.feed_forward.forward(scope, self.norm.forward(scope, x, "feed_forward_norm"))
        return self._join(scope, x, fed, "post_feed_forward_norm")

    def _join(self, scope: Scope, x: Rows, branch: Rows, norm_name: str) -> Rows:
        if self.branch_norm:
            branch = self.branch_norm.forward(scope, branch, norm_name)
        return scope.ops.add(x, branch, self.branch_scale)


@dataclass(frozen=True, slots=True)
class Stack:
    layers: tuple[Layer, ...]

    @classmethod
    def of(cls, mixers: Sequence[Mixer], feed_forwards: Sequence[FeedForward], norm: Norm) -> Self:
        return cls(tuple(Layer(mixer, fed, norm) for mixer, fed in zip(mixers, feed_forwards, strict=True)))

    def with_layers(self, **changes: Any) -> Self:
        """A copy with the same changes to every layer."""
        return replace(self, layers=tuple(replace(layer, **changes) for layer in self.layers))

    def within(self, context_length: int) -> Self:
        """The stack as it runs on sequences up to this length: a window that holds them whole is none."""
        mixers = {mixer: mixer.within(context_length) for mixer in {layer.mixer for layer in self.layers}}
        return replace(self, layers=tuple(replace(layer, mixer=mixers[layer.mixer]) for layer in self.layers))

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(layer.mixer.rope for layer in self.layers if layer.mixer.rope))

    @property
    def cache_groups(self) -> list[CacheGroup]:
        """Layers that remember alike form a group. The groups are in the order of their first layers."""
        kinds = Counter(layer.mixer.cache_group for layer in self.layers)
        return [replace(kind, layers=layers) for kind, layers in kinds.items()]

    def cache_groups_in(self, precision: KVPrecision) -> list[CacheGroup]:
        """With keys and values in this precision. States have no choice."""
        return [replace(each, precision=precision) if isinstance(each, KVGroup) else each for each in self.cache_groups]

    def take(self, take: "Taker") -> None:
        for index, layer in enumerate(self.layers):
            layer.take(take.layer(index))
        for index, rope in enumerate(self.ropes):
            rope.take(take.under(f"ropes.{index}."))

    def decode(self, scope: Scope, x: Rows, batch: Batch, caches: Sequence[Cache]) -> Rows:
        """The rows of `batch.logit_rows`. Of the others, the last layer needs only what it stores."""
        tables = self._rope_tables(scope, batch.positions)
        for index, (layer, cache) in enumerate(zip(self.layers, self._layer_caches(batch, caches), strict=True)):
            context = Context(tables, batch, cache, last=index == len(self.layers) - 1)
            x = layer.forward(scope.under(f"layers.{index}."), x, context, batch.logit_rows if context.last else None)
        return x

    def encode(self, scope: Scope, x: Rows, positions: Rows, spans: Mapping[int, Span]) -> Rows:
        """All rows, with no cache. `spans` says what they see, for each window that a layer has."""
        context = Context(self._rope_tables(scope, positions), spans=spans)
        for index, layer in enumerate(self.layers):
            x = layer.forward(scope.under(f"layers.{index}."), x, context)
        return x

    def _rope_tables(self, scope: Scope, positions: Rows) -> dict[Rope, Rows]:
        return {rope: rope.table(scope.under(f"ropes.{index}."), positions) for index, rope in enumerate(self.ropes)}

    def _layer_caches(self, batch: Batch, caches: Sequence[Cache]) -> Iterator[LayerCache]:
        kinds = [layer.mixer.cache_group for layer in self.layers]
        groups = {kind: (group, count()) for group, kind in enumerate(dict.fromkeys(kinds))}
        for kind in kinds:
            group, places = groups[kind]
            yield LayerCache(caches[group], next(places), batch.tables[group])


def all_but_every(period: int, layers: int) -> list[bool]:
    """The usual pattern of a model with two kinds of layer: False for the last layer of each period."""
    return [(index + 1) % period != 0 for index in range(layers)]
