"""A decoder with a draft head: a few layers that guess further tokens from the decoder's last hidden row.

That row is kept in the cache as a small recurrent state. So it follows a sequence through chunks, rejected drafts,
forks and prefix hits as any state does, and never leaves the device.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from relume.backends.caches import KVPrecision, StateGroup
from relume.backends.ops import Batch, Cache, LayerCache, Matrix, Ops, Rows, Vector
from relume.models.assistant_head import AssistantHead
from relume.models.blocks.block import Scope
from relume.models.decoder import Decoder
from relume.models.mtp_head import MTPHead
from relume.types.errors import ModelError

if TYPE_CHECKING:
    from relume.models.conventions import Taker

# A head is a frozen dataclass, like a block. Its `guess` takes a token's embedding and the hidden row of the token
# before, and gives the row for the logits and the hidden row for the next draft.
DraftHead: TypeAlias = MTPHead | AssistantHead


class OnlyAHeadError(ModelError):
    """A draft head was given in place of a model."""


def take_head(head: DraftHead, take: "Taker", decoder_width: int) -> None:
    head.take(take)
    take.keep_vector("delay", np.array([[1.0], [0.0]], np.float32).repeat(decoder_width, axis=1))


class DraftingDecoder(Decoder):
    """Its logits are the plain decoder's, to the bit. The head's cache groups follow the decoder's."""

    def __init__(
        self, plain: Decoder, head: DraftHead, weights: Mapping[str, Matrix | Vector], kv_precision: KVPrecision
    ) -> None:
        super().__init__(plain.config, plain.weights, plain.context_length, kv_precision, plain.look_up_ngrams)
        self.plain, self.head, self._head_weights = plain, head.within(plain.context_length), weights
        keys = (
            [replace(self.head.attention.cache_group, precision=kv_precision)] if isinstance(self.head, MTPHead) else []
        )
        # If not, it reads the decoder's, which end before the first draft. All its drafts then stand at that place.
        self.has_own_keys = bool(keys)
        self.cache_groups = [*plain.cache_groups, *keys, StateGroup(1, (plain.config.width,))]

    def forward(self, ops: Ops, batch: Batch, caches: Sequence[Cache]) -> Rows:
        scope = Scope(ops, self._head_weights)
        embedded, additions = self._embed(ops, batch)
        hidden = self._hidden(ops, embedded, batch, caches, additions, every_row=self.has_own_keys)
        if isinstance(self.head, AssistantHead):  # rows without logits get zeros: no draft starts from one
            self._delay(scope, ops.put_rows(ops.scale(embedded, 0.0), batch.logit_rows, hidden), batch, caches)
            return self._logits(ops, hidden)
        before = self._delay(scope, hidden, batch, caches)
        self.head.remember(scope, self._for_head(ops, batch, embedded), before, batch, _in_group(-2, batch, caches))
        return self._logits(ops, ops.take_rows(hidden, batch.logit_rows))

    def draft(self, ops: Ops, batch: Batch, caches: Sequence[Cache]) -> Rows:
        """The head's logits, for one token of each sequence. A row must read one hidden row's slot and write another.

        It writes nothing that `forward` does not overwrite when it computes the same tokens.
        """
        scope = Scope(ops, self._head_weights)
        embedded = self._for_head(ops, batch, self._embed(ops, batch)[0])
        before = self._delay(scope, embedded, batch, caches)  # only to read: what it writes is replaced below
        read = [_in_group(-2, batch, caches)] if self.has_own_keys else self._stack.layer_caches(batch, caches)
        x, hidden = self.head.guess(scope, embedded, before, batch, read)
        self._delay(scope, hidden, batch, caches)
        x = ops.take_rows(x, batch.logit_rows)
        return scope.linear(x, "output") if "output" in self._head_weights else self._logits(ops, x)

    def _for_head(self, ops: Ops, batch: Batch, embedded: Rows) -> Rows:
        """Few heads have an embedding of their own."""
        if "embedding" not in self._head_weights:
            return embedded
        own = ops.embed(self._head_weights["embedding"], batch.tokens)
        if batch.picture_rows is None:
            return own
        return ops.put_rows(own, batch.picture_rows, ops.take_rows(embedded, batch.picture_rows))

    def _delay(self, scope: Scope, hidden: Rows, batch: Batch, caches: Sequence[Cache]) -> Rows:
        """For each row, that of the token before it: a convolution whose taps are 1 and 0."""
        return scope.ops.causal_conv(hidden, scope.weight("delay"), None, _in_group(-1, batch, caches), 0)


def _in_group(number: int, batch: Batch, caches: Sequence[Cache]) -> LayerCache:
    return LayerCache(caches[number], 0, batch.tables[number])
