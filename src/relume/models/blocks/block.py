"""What the stack asks of a block, and what it hands one.

A block is a frozen dataclass of plain values and other blocks, so that the model cache can keep it as JSON.
Its forward pass is recorded once and replayed: it may branch on its fields, but never on a value or a row count.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self, TypeAlias

from relume.backends.caches import CacheGroup
from relume.backends.ops import Adapting, Batch, LayerCache, Matrix, Ops, Rows, Vector
from relume.formats.tensors import INPUT_SCALE

if TYPE_CHECKING:
    from relume.models.blocks.experts import Experts
    from relume.models.blocks.rope import Rope
    from relume.models.conventions import Taker

Span: TypeAlias = tuple[Rows, Rows]  # the first and the last row that each row attends to


class Scope(NamedTuple):
    """The ops, and the loaded weights whose names start with `prefix`."""

    ops: Ops
    weights: Mapping[str, Matrix | Vector]
    prefix: str = ""
    adapting: Adapting | None = None  # of the rows that it is used for

    def under(self, prefix: str) -> "Scope":
        return self._replace(prefix=self.prefix + prefix)

    def weight(self, name: str) -> Matrix | Vector:
        return self.weights[self.prefix + name]

    def optional(self, name: str) -> Vector | None:
        return self.weights.get(self.prefix + name)

    def linear(self, x: Rows, name: str) -> Rows:
        """With the matrix's bias, AWQ's factors on its inputs and the rows' adapters, where there are any."""
        factors = self.optional(f"{name}.{INPUT_SCALE}")
        scaled = x if factors is None else self.ops.scale_columns(x, factors)
        product = self.ops.linear(scaled, self.weight(name), self.optional(name + ".bias"))
        return self.ops.adapt(product, x, self.prefix + name, self.adapting) if self.adapting else product


class Context(NamedTuple):
    """Where the rows stand among each other. A decoder's layer has a batch and a cache; an encoder's has spans."""

    rope_tables: Mapping["Rope", Rows]
    batch: Batch | None = None
    cache: LayerCache | None = None
    spans: Mapping[int, Span] | None = None  # by the layer's window
    last: bool = False  # whether only the batch's logit rows go on from this layer
    own_input: Rows | None = None  # the layer's own embeddings, of tokens or of n-grams
    wanted: Rows | None = None  # in an encoder, the only rows that go on from this layer

    def going_on(self, ops: Ops, x: Rows) -> Rows:
        """Of all the rows that were mixed, those that the rest of the model needs."""
        if self.wanted is not None:
            return ops.take_rows(x, self.wanted)
        return ops.take_rows(x, self.batch.logit_rows) if self.batch and self.last else x

    def scope_going_on(self, scope: Scope) -> Scope:
        """For those rows."""
        if not scope.adapting:
            return scope
        slots, strengths = scope.adapting
        return scope._replace(adapting=Adapting(slots, self.going_on(scope.ops, strengths)))


class Mixer(Protocol):
    """The half of a layer that moves information between tokens."""

    @property
    def rope(self) -> "Rope | None": ...

    @property
    def cache_group(self) -> CacheGroup:
        """What it remembers of a sequence, as a group of one layer."""

    @property
    def cache_source(self) -> int | None:
        """The earlier layer whose cache it reads, if it has none of its own."""

    def within(self, context_length: int) -> Self:
        """The simplest block that does the same for sequences up to this length."""

    def take(self, take: "Taker") -> None: ...

    def mix(self, scope: Scope, x: Rows, context: Context) -> Rows:
        """All that needs the other tokens, or that they need."""

    def project(self, scope: Scope, mixed: Rows) -> Rows:
        """The rest, back to the model's width. It may be given only some of the rows."""

    def describe(self) -> str: ...


class FeedForward(Protocol):
    """The half of a layer that works on each token alone."""

    @property
    def mixture(self) -> "Experts | None":
        """Its experts, if a token uses only some of the weights, and another token others."""

    def take(self, take: "Taker") -> None: ...

    def forward(self, scope: Scope, x: Rows) -> Rows: ...
