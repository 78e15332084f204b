"""Embeddings of a token's last few tokens, found by hashes in a table that is too large to hold in memory."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from relume.backends.ops import Rows
from relume.models.blocks.block import Context, Scope
from relume.models.blocks.delta_net import SPARE_STATE
from relume.models.blocks.streams import Streams

if TYPE_CHECKING:
    from relume.models.conventions import Taker


@dataclass(frozen=True, slots=True)
class NgramHash:
    """A head hashes the last two tokens, or three, and so on. There are as many heads for each length."""

    multipliers: tuple[int, ...]  # for the token itself, and then for each one before it
    offsets: tuple[int, ...]  # where each head's rows start in the table
    sizes: tuple[int, ...]  # how many rows each has
    boundary: int  # the token that hides those before it, and stands for any that are hidden or absent

    def row_ids(self, latest: NDArray[np.int64]) -> NDArray[np.int64]:
        """A column for each head. A row of `latest` is a token and then those before it, or -1 before the first."""
        tokens = latest[:, : len(self.multipliers)].copy()
        earlier = tokens[:, 1:]
        earlier[np.logical_or.accumulate((earlier == self.boundary) | (earlier < 0), axis=1)] = self.boundary
        hashes = np.bitwise_xor.accumulate(tokens * self.multipliers, axis=1)[:, 1:]
        by_head = hashes.repeat(len(self.sizes) // hashes.shape[1], axis=1)
        return np.asarray(by_head % self.sizes + self.offsets, np.int64)


@dataclass(frozen=True, slots=True)
class Ngrams:
    """Each stream takes as much of the embedding as it agrees with it. A convolution then adds the earlier tokens'."""

    hash: NgramHash
    table: tuple[str, ...]  # its tensors, as the model's files name them
    width: int  # of all heads' rows together
    taps: int

    @property
    def _spacing(self) -> int:
        return len(self.hash.multipliers)

    @property
    def reach(self) -> int:
        """How many tokens the convolution spans."""
        return (self.taps - 1) * self._spacing + 1

    def take(self, take: "Taker", streams: Streams) -> None:
        channels = streams.count * streams.width
        take.linear("ngram_key_value", {"ple_key": channels, "ple_value": streams.width}, self.width)
        for name in ("key", "query", "conv"):
            streams.take_norm(take, f"ngram_{name}_norm", f"ple_norm_{name}")
        take.squeeze("ple_conv1d.weight")
        spaced = np.zeros((self.reach, channels), np.float32)
        spaced[:: self._spacing] = take.values("ple_conv1d.weight", channels, self.taps).T
        take.keep_vector("ngram_taps", spaced.ravel())

    def forward(self, scope: Scope, x: Rows, streams: Streams, context: Context) -> Rows:
        assert context.cache
        ops, widths = scope.ops, [streams.count * streams.width, streams.width]
        key, value = ops.split(scope.linear(context.own_input, "ngram_key_value"), widths)
        key, query = streams.norm(scope, key, "ngram_key_norm"), streams.norm(scope, x, "ngram_query_norm")
        agreement = ops.scale(ops.sum_parts(ops.activate(key, "identity", query), streams.count), streams.width**-0.5)
        shares = ops.activate(ops.activate(agreement, "signed_root"), "sigmoid")
        taken = ops.scale_parts(streams.repeat(scope, value), shares)
        normed = streams.norm(scope, taken, "ngram_conv_norm")
        return ops.add(taken, ops.causal_conv(normed, scope.weight("ngram_taps"), "silu", context.cache, SPARE_STATE))
