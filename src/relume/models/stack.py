"""The layers of a model: a decoder's, an encoder's or a vision tower's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from relume.backends.caches import CacheGroup, KVGroup, KVPrecision
from relume.backends.ops import Batch, Cache, LayerCache, Ops, Rows
from relume.models.blocks.block import Context, FeedForward, Mixer, Scope, Span
from relume.models.blocks.norm import Norm
from relume.models.blocks.rope import Rope
from relume.models.layer import Layer

if TYPE_CHECKING:
    from relume.models.blocks.experts import Experts
    from relume.models.blocks.ngrams import Ngrams
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class Stack:
    layers: tuple[Layer, ...]

    @classmethod
    def of(cls, mixers: Sequence[Mixer], feed_forwards: Sequence[FeedForward | None], norm: Norm) -> Self:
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
    def mixture(self) -> "Experts | None":
        """The experts of the last layer that has any."""
        found = [layer.feed_forward.mixture for layer in self.layers if layer.feed_forward]
        return next((experts for experts in reversed(found) if experts), None)

    @property
    def ngrams(self) -> "list[Ngrams]":
        return [layer.ngrams for layer in self.layers if layer.ngrams]

    @property
    def last_storing(self) -> int:
        """The index of the last layer with a cache of its own."""
        return max(index for index, layer in enumerate(self.layers) if layer.mixer.cache_source is None)

    @property
    def cache_groups(self) -> list[CacheGroup]:
        """Layers that remember alike form a group. The groups are in the order of their first layers."""
        kinds = Counter(layer.mixer.cache_group for layer in self.layers if layer.mixer.cache_source is None)
        return [replace(kind, layers=layers) for kind, layers in kinds.items()]

    def cache_groups_in(self, precision: KVPrecision) -> list[CacheGroup]:
        """With keys and values in this precision. States have no choice."""
        return [replace(each, precision=precision) if isinstance(each, KVGroup) else each for each in self.cache_groups]

    def take(self, take: "Taker") -> None:
        for index, layer in enumerate(self.layers):
            layer.take(take.layer(index))
        for index, rope in enumerate(self.ropes):
            rope.take(take.under(f"ropes.{index}."))

    def decode(
        self,
        scope: Scope,
        x: Rows,
        batch: Batch,
        caches: Sequence[Cache],
        own_inputs: Sequence[Rows | None] = (),
        picture_additions: Sequence[Rows] = (),
        every_row: bool = False,
    ) -> Rows:
        """The rows of `batch.logit_rows`, or every row. The others stop at the last layer that stores anything.

        `own_inputs` has one for each layer, if any. `picture_additions` join the pictures after the first layers.
        """
        ops, tables = scope.ops, self.rope_tables(scope, batch.positions)
        last = None if every_row else self.last_storing
        inputs: Sequence[Rows | None] = own_inputs or [None] * len(self.layers)
        for index, (layer, cache) in enumerate(zip(self.layers, self.layer_caches(batch, caches), strict=True)):
            context = Context(tables, batch, cache, last=index == last, own_input=inputs[index])
            x = layer.forward(scope.under(f"layers.{index}."), x, context)
            if index < len(picture_additions):
                pictures = ops.add(ops.take_rows(x, batch.picture_rows), picture_additions[index])
                x = ops.put_rows(x, batch.picture_rows, pictures)
            if context.last and index + 1 < len(self.layers):
                inputs = [None if each is None else context.going_on(ops, each) for each in inputs]
                batch, scope = _logit_rows_alone(ops, batch), context.scope_going_on(scope)
                tables = self.rope_tables(scope, batch.positions)
        return x

    def encode(
        self, scope: Scope, x: Rows, positions: Rows, spans: Mapping[int, Span], wanted: Rows | None = None
    ) -> Rows:
        """All rows or the `wanted`, with no cache. `spans` says what they see, for each window that a layer has."""
        context = Context(self.rope_tables(scope, positions), spans=spans)
        for index, layer in enumerate(self.layers):
            if index + 1 == len(self.layers):
                context = context._replace(wanted=wanted)
            x = layer.forward(scope.under(f"layers.{index}."), x, context)
        return x

    def rope_tables(self, scope: Scope, positions: Rows) -> dict[Rope, Rows]:
        return {rope: rope.table(scope.under(f"ropes.{index}."), positions) for index, rope in enumerate(self.ropes)}

    def layer_caches(self, batch: Batch, caches: Sequence[Cache]) -> list[LayerCache]:
        """What each layer reads. There is a cache for each of `cache_groups`."""
        found: list[LayerCache] = []
        layers_so_far = Counter[CacheGroup]()
        for layer in self.layers:
            if layer.mixer.cache_source is not None:
                found.append(found[layer.mixer.cache_source])
                continue
            kind = layer.mixer.cache_group
            layers_so_far[kind] += 1
            group = list(layers_so_far).index(kind)
            found.append(LayerCache(caches[group], layers_so_far[kind] - 1, batch.tables[group]))
        return found


def _logit_rows_alone(ops: Ops, batch: Batch) -> Batch:
    """With what attention needs to know of them."""
    fields = ("positions", "cache_indices", "last_visible", "table_starts")
    return batch._replace(**{field: ops.take_rows(getattr(batch, field), batch.logit_rows) for field in fields})


def all_but_every(period: int, layers: int) -> list[bool]:
    """The usual pattern of a model with two kinds of layer: False for the last layer of each period."""
    return [(index + 1) % period != 0 for index in range(layers)]
