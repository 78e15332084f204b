"""The operations that models are written in.

A model never reads a value or a row count, so one recording of its calls serves every batch.
No operation changes its arguments.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

# Each back end has its own classes for these; a model only passes them on.
Rows: TypeAlias = Any  # two-dimensional, a row a token: activations, or int32 inputs
Matrix: TypeAlias = Any  # weights of shape (outputs, inputs), from `Backend.matrix`
Vector: TypeAlias = Any  # float32 weights, from `Backend.vector`
KVCache: TypeAlias = Any  # from `Backend.kv_cache`

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]


class Batch(NamedTuple):
    """One flat batch of prompt chunks and decoding tokens. All but `pictures` is int32."""

    tokens: Rows
    positions: Rows  # three rope positions a token; text has the same number three times
    cache_indices: Rows  # each token's index in its own sequence
    last_visible: Rows  # the last cache index that it attends to
    table_starts: Rows  # where its sequence's blocks start in `block_table`
    block_table: Rows  # the block ids of all the batch's sequences, end to end
    logit_rows: Rows  # the rows that need logits
    picture_rows: Rows | None = None  # the rows whose embeddings are replaced...
    pictures: Rows | None = None  # ...by these


@dataclass(frozen=True, slots=True)
class Attention:
    """Head counts follow from the widths of the queries and keys."""

    head_size: int
    scale: float
    window: int = 0  # a query at p sees a key at k when p - k < window; 0 is no limit
    softcap: float = 0.0  # scores become softcap * tanh(score / softcap); 0 is off


@dataclass(frozen=True, slots=True)
class Experts:
    """Gated feed-forward networks. Each matrix holds the rows of all experts, one after another."""

    gate: Matrix
    up: Matrix
    down: Matrix
    activation: Activation
    used: int  # experts a token
    renormalise: bool  # whether the chosen experts' probabilities are scaled to sum to one


class Ops(Protocol):
    def embed(self, table: Matrix, ids: Rows) -> Rows:
        """The rows of `table` that `ids` names."""

    def linear(self, x: Rows, weights: Matrix, bias: Vector | None = None) -> Rows:
        """`x @ weights.T + bias`."""

    def split(self, x: Rows, widths: Sequence[int]) -> Sequence[Rows]:
        """Consecutive columns of `x`."""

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

    def softcap(self, x: Rows, cap: float) -> Rows:
        """`cap * tanh(x / cap)`."""

    def rope_table(self, positions: Rows, frequencies: Vector, axes: Vector, scale: float = 1.0) -> Rows:
        """Cosines, then sines, times `scale`. Pair i turns by `positions[axes[i]] * frequencies[i]`."""

    def rope(self, x: Rows, table: Rows, head_size: int) -> Rows:
        """In each head, turn columns (i, i + pairs) by `table`. Columns past `2 * pairs` stay as they are."""

    def paged_attention(
        self, q: Rows, k: Rows, v: Rows, attention: Attention, batch: Batch, cache: KVCache, layer: int
    ) -> Rows:
        """Store the batch's keys and values, then attend to each token's own sequence."""

    def full_attention(self, q: Rows, k: Rows, v: Rows, attention: Attention, first: Rows, last: Rows) -> Rows:
        """Attention with no cache: row i sees rows `first[i]` to `last[i]`, both included."""

    def experts(self, x: Rows, router_logits: Rows, experts: Experts) -> Rows:
        """The best experts' outputs, weighted by the softmax of `router_logits`."""

    def take_rows(self, x: Rows, indices: Rows) -> Rows:
        """A row for each row of `indices`: the rows of `x` that it names, side by side."""

    def put_rows(self, x: Rows, indices: Rows, rows: Rows) -> Rows:
        """`x` with the rows that `indices` names replaced by `rows`."""
