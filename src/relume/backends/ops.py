"""The operations that models are written in.

A model never reads a value or a row count, so one recording of its calls serves every batch.
No operation changes its arguments, but for a cache and the product that `adapt` is given.

In a recurrent layer, the rows of a sequence are consecutive, and a row continues the one before it exactly when it
reads the slot that that one writes. A row that reads one slot and writes another leaves the first as it was. In one
pass, a slot that one sequence writes must be touched by no other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from relume.backends.adapters import AdapterSlots

# Each back end has its own classes for these; a model only passes them on.
Rows: TypeAlias = Any  # two-dimensional, a row a token: activations, or int32 inputs
Matrix: TypeAlias = Any  # weights of shape (outputs, inputs), from `Backend.matrix`
Vector: TypeAlias = Any  # float32 weights, from `Backend.vector`
Cache: TypeAlias = Any  # one group's storage, from `Backend.cache`
Choices: TypeAlias = Any  # the experts that each row goes to, from `Ops.route`

Activation: TypeAlias = Literal[
    "silu", "gelu", "gelu_tanh", "quick_gelu", "sigmoid", "relu_squared", "identity", "signed_root"
]

LONGEST_NGRAM = 8
BIAS_MARGIN = 16


class Batch(NamedTuple):
    """One flat batch of prompt chunks and decoding tokens. Its arrays are int32, up to `picture_rows`."""

    tokens: Rows
    positions: Rows  # three rope positions a token; text has the same number three times
    cache_indices: Rows  # each token's index in its own sequence
    last_visible: Rows  # the last cache index that it attends to
    logit_rows: Rows  # the rows that need logits
    table_starts: Rows  # where its sequence's blocks start, in the table of every KV group
    # One for each cache group. Of a KV group: the block ids of all the batch's sequences, end to end; a block that is
    # wholly behind the window may be -1. Of a state group: for each token, the slot that it reads and the slot that
    # it writes. Reading -1 gives a fresh state of zeros.
    tables: Sequence[Rows]
    picture_rows: Rows | None = None  # the rows whose embeddings are replaced...
    pictures: Rows | None = None  # ...by these
    ngrams: Rows | None = None  # for a model with tables of them, the rows that each token looks up
    strengths: Rows | None = None  # if any token has adapters: for each slot, how much of its adapter a token gets
    adapters: AdapterSlots | None = None  # no input of a graph, but what it finds those adapters through

    def present(self) -> tuple[str, ...]:
        """The names of the fields that hold one array each. Batches that differ in these need different graphs."""
        arrays = (name for name in self._fields if name not in ("tables", "adapters"))
        return tuple(name for name in arrays if getattr(self, name) is not None)

    def flatten(self) -> list[Rows]:
        """As a graph's inputs: the fields that are present, and then the tables."""
        return [*(getattr(self, name) for name in self.present()), *self.tables]

    @classmethod
    def unflatten(cls, present: Sequence[str], inputs: Sequence[Rows]) -> "Batch":
        return cls(**dict(zip(present, inputs, strict=False)), tables=inputs[len(present) :])


class Adapting(NamedTuple):
    """The adapters of some rows, as in a `Batch`."""

    slots: AdapterSlots
    strengths: Rows


class LayerCache(NamedTuple):
    """Where one layer keeps what it remembers."""

    storage: Cache
    layer: int  # counted within its group
    table: Rows  # its group's, from `Batch.tables`


@dataclass(frozen=True, slots=True)
class Attention:
    """Head counts follow from the widths of the queries and keys."""

    head_size: int
    scale: float
    window: int = 0  # a query at p sees a key at k when p - k < window; 0 is no limit
    softcap: float = 0.0  # scores become softcap * tanh(score / softcap); 0 is off
    logit_rows_only: bool = False  # if so, `attend` may leave any values in the other rows


class Selection(NamedTuple):
    """Sparse attention. Tokens form groups, and a row sees its best `groups` and the one that is not yet whole.

    A group's key is the start of its last token's note. Its score is the sum, over the heads of a row of `queries`, of
    their products with that key that are positive. Ties go to the earliest group.
    """

    queries: Rows
    head_size: int
    group_size: int
    groups: int
    context_length: int


class DeltaRule(NamedTuple):
    """A Gated DeltaNet layer's constants. Head counts follow from the widths of the keys and values."""

    key_size: int
    value_size: int
    rates: Vector  # -exp(A_log), one for each value head
    dt_bias: Vector  # one for each value head
    tiled: bool  # value head h uses key head h % key_heads, as in GGUF; otherwise h // (value_heads // key_heads)


class StateSpace(NamedTuple):
    """A Mamba-2 layer's constants. The vectors have a value for each head."""

    state_size: int
    rates: Vector  # -exp(A_log)
    dt_bias: Vector
    skip: Vector  # how much of its input a head adds to its result
    least_step: float = 0.0


class Scoring(NamedTuple):
    """How a router's logits become weights. The vectors have a value for each expert."""

    sigmoid: bool = False  # of each logit alone, in place of their softmax
    preference: Vector | None = None  # added to the sigmoids to choose experts, but not to weigh them
    factors: Vector | None = None  # on the final weights


SOFTMAX = Scoring()


class Ops(Protocol):
    def embed(self, table: Matrix, ids: Rows) -> Rows:
        """The rows of `table` that `ids` names."""

    def linear(self, x: Rows, weights: Matrix, bias: Vector | None = None) -> Rows:
        """`x @ weights.T + bias`."""

    def adapt(self, product: Rows, x: Rows, name: str, adapting: Adapting) -> Rows:
        """Add to the `product` of `x` and the matrix of this name what each row's adapters do, in place."""

    def split(self, x: Rows, widths: Sequence[int]) -> Sequence[Rows]:
        """Consecutive columns of `x`."""

    def join(self, parts: Sequence[Rows]) -> Rows:
        """Side by side: the reverse of `split`."""

    def rms_norm(self, x: Rows, weight: Vector, epsilon: float) -> Rows:
        """Normalise each run of `len(weight)` columns: the whole row, or a head."""

    def layer_norm(self, x: Rows, weight: Vector, bias: Vector, epsilon: float) -> Rows:
        """Centre and normalise each row."""

    def activate(self, x: Rows, activation: Activation, times: Rows | None = None) -> Rows:
        """`activation(x)`, or `activation(x) * times`."""

    def add(self, x: Rows, y: Rows, scale: float = 1.0) -> Rows:
        """`x + scale * y`."""

    def scale(self, x: Rows, factor: float) -> Rows:
        """`factor * x`."""

    def scale_columns(self, x: Rows, factors: Vector | None, offsets: Vector | None = None) -> Rows:
        """`x * factors + offsets`, which have a value for each column."""

    def scale_parts(self, x: Rows, factors: Rows) -> Rows:
        """Each of a row's equal parts, such as its heads, times its own column of `factors`."""

    def sum_parts(self, x: Rows, parts: int) -> Rows:
        """A column for each of a row's equal parts."""

    def clamp(self, x: Rows, low: float, high: float) -> Rows:
        """Either bound may be infinite."""

    def softcap(self, x: Rows, cap: float) -> Rows:
        """`cap * tanh(x / cap)`."""

    def rope_table(self, positions: Rows, frequencies: Vector, axes: Vector, scale: float = 1.0) -> Rows:
        """Cosines, then sines, times `scale`. Pair i turns by `positions[axes[i]] * frequencies[i]`."""

    def position_factors(self, indices: Rows, period: int, growth: float) -> Rows:
        """One column: `1 + growth * log(1 + index // period)`."""

    def rope(self, x: Rows, table: Rows, head_size: int) -> Rows:
        """In each head, turn columns (i, i + pairs) by `table`. Columns past `2 * pairs` stay as they are."""

    def store_kv(self, k: Rows, v: Rows, batch: Batch, cache: LayerCache) -> None:
        """Put each token's key and value at its cache index."""

    def attend(
        self,
        q: Rows,
        attention: Attention,
        batch: Batch,
        cache: LayerCache,
        sinks: Vector | None = None,
        selection: Selection | None = None,
    ) -> Rows:
        """Each token attends to what is stored of its own sequence.

        A head's sink is one more score in its softmax, which has no value.
        """

    def store_notes(self, notes: Rows, batch: Batch, cache: LayerCache, every: int = 1) -> None:
        """Put a row at the start of its token's note, if that token is the last of a group of `every`."""

    def read_notes(self, batch: Batch, cache: LayerCache, back: int) -> Rows:
        """For each token, the note of the one `back` places before it, or else of its sequence's first."""

    def full_attention(
        self, q: Rows, k: Rows, v: Rows, attention: Attention, first: Rows, last: Rows, bias: Vector | None = None
    ) -> Rows:
        """Attention with no cache: row i sees rows `first[i]` to `last[i]`, both included, or those in its window.

        `bias` has 2n values for each head. Value n + j - i is added to row i's score for row j. The `BIAS_MARGIN`
        values at either end are alike, and also serve rows that are farther apart.
        """

    def causal_conv(self, x: Rows, taps: Vector, activation: Activation | None, cache: LayerCache, part: int) -> Rows:
        """Each column's weighted sum over its sequence's latest tokens.

        `taps` is (count, width), the oldest token's first. Its part of the state holds (count - 1) * width values.
        """

    def delta_rule(
        self, q: Rows, k: Rows, v: Rows, a: Rows, b: Rows, rule: DeltaRule, cache: LayerCache, part: int
    ) -> Rows:
        """Gated DeltaNet, token by token in float32. The result has the shape of `v`.

        It scales `q` and `k` to length one, and `q` then by 1 / sqrt(key_size). `a` and `b` have a column for each
        value head: the decay is exp(rate * softplus(a + dt_bias)), and the strength of a write is sigmoid(b).
        Its part of the state holds value_heads * key_size * value_size values.
        """

    def state_space(self, x: Rows, b: Rows, c: Rows, dt: Rows, space: StateSpace, cache: LayerCache, part: int) -> Rows:
        """Mamba-2, token by token in float32. The result has the shape of `x`.

        `dt` has a column for each head, whose step is softplus(dt + dt_bias). Its state decays by exp(rate * step),
        gains the outer product of `b` and step * x, and is read with `c`. Those two have `state_size` columns for each
        group of consecutive heads. Its part of the state holds `state_size` values for each column of `x`.
        """

    def route(self, logits: Rows, used: int, renormalise: bool, scoring: Scoring = SOFTMAX) -> tuple[Choices, Rows]:
        """Each row's `used` best experts, the lowest id first on a tie, and their weights.

        With `renormalise`, the weights of the chosen are scaled to sum to one.
        """

    def routed_linear(self, x: Rows, stack: Matrix, choices: Choices, biases: Vector | None = None) -> Rows:
        """Each row times each of its experts' matrices, which `stack` holds one after another.

        `x` has one input a row, or one a choice, side by side. The results lie side by side.
        """

    def head_linear(self, x: Rows, stack: Matrix, heads: int) -> Rows:
        """Each of a row's heads times its own matrix, which `stack` holds one after another."""

    def mix(self, outputs: Rows, weights: Rows) -> Rows:
        """The sum of side-by-side outputs times their weights, in rank order. One column of weights scales each row."""

    def take_rows(self, x: Rows, indices: Rows) -> Rows:
        """A row for each row of `indices`: the rows of `x` that it names, side by side."""

    def put_rows(self, x: Rows, indices: Rows, rows: Rows) -> Rows:
        """`x` with the rows that `indices` names replaced by `rows`."""
