"""A text model: an embedding, a stack of layers, and the logits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relume.backends.caches import KVPrecision
from relume.backends.ops import Adapting, Batch, Cache, Matrix, Ops, Rows, Vector
from relume.models.blocks.block import Scope
from relume.models.blocks.norm import Norm
from relume.models.stack import Stack
from relume.types.errors import ConfigError

if TYPE_CHECKING:
    from relume.models.conventions import Taker

# Gives `Batch.ngrams`. A row of its argument is a token and then those before it, or -1 before the first.
NgramLookUp: TypeAlias = Callable[[NDArray[np.int64]], NDArray[np.float32]]


@dataclass(frozen=True, slots=True)
class DecoderConfig:
    """A decoder as data, whatever file it came from."""

    architecture: str
    vocab_size: int
    width: int
    context_length: int
    stack: Stack
    output_norm: Norm
    learned_positions: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float = 0.0
    deep_pictures: int = 0  # a picture's rows come with this many more, which are added after the first layers
    rescaled: bool = False  # as in `Checkpoint`

    def take(self, take: "Taker") -> None:
        take.weights.discard("rotary_emb.inv_freq")  # older transformers saved this buffer; the config gives it
        embedding, output, may_tie = "token_embd.weight", "output.weight", take.convention.may_tie
        if may_tie and not take.has(embedding) and take.has(output):
            embedding = output  # of two tied tensors, a writer may keep either
        take.keep_matrix("embedding", [take.rows(embedding, self.vocab_size, self.width)])
        if self.learned_positions:
            take.keep_matrix("positions", [take.rows("position_embd.weight", self.context_length, self.width)])
        if per_layer := self.stack.layers[0].embeddings:
            per_layer.take_table(take, self.vocab_size, len(self.stack.layers))
        self.stack.take(take)
        self.output_norm.take(take, "output_norm", "output_norm")
        if take.has(output) or not may_tie:
            take.keep_matrix("output", [take.rows(output, self.vocab_size, self.width)])


class Decoder:
    def __init__(
        self,
        config: DecoderConfig,
        weights: Mapping[str, Matrix | Vector],
        context_length: int,
        kv_precision: KVPrecision = "f16",
        look_up_ngrams: NgramLookUp | None = None,
    ) -> None:
        """`weights` has the names of a `ModelPlan`."""
        if config.learned_positions and context_length > config.context_length:
            raise ConfigError(
                f"This model has no positions past {config.context_length}; set max_context to that or less."
            )
        self.config = config
        self.context_length = context_length
        self.weights = weights
        self.look_up_ngrams = look_up_ngrams
        self._stack = config.stack.within(context_length)
        self.cache_groups = self._stack.cache_groups_in(kv_precision)
        self.routed = self._stack.mixture is not None

    def forward(self, ops: Ops, batch: Batch, caches: Sequence[Cache]) -> Rows:
        """The logits of `batch.logit_rows`. There is a cache for each of `cache_groups`."""
        embedded, additions = self._embed(ops, batch)
        return self._logits(ops, self._hidden(ops, embedded, batch, caches, additions))

    def _embed(self, ops: Ops, batch: Batch) -> tuple[Rows, Sequence[Rows]]:
        """The first layer's input, and what is added to the pictures' rows after the first layers."""
        config = self.config
        x = ops.embed(self.weights["embedding"], batch.tokens)
        if config.embedding_scale != 1:
            x = ops.scale(x, config.embedding_scale)
        additions: Sequence[Rows] = ()
        if batch.pictures is not None:
            pictures, *additions = ops.split(batch.pictures, [config.width] * (1 + config.deep_pictures))
            x = ops.put_rows(x, batch.picture_rows, pictures)
        if config.learned_positions:
            x = ops.add(x, ops.embed(self.weights["positions"], batch.cache_indices))
        return x, additions

    def _hidden(
        self,
        ops: Ops,
        x: Rows,
        batch: Batch,
        caches: Sequence[Cache],
        additions: Sequence[Rows],
        every_row: bool = False,
    ) -> Rows:
        """The normed rows from which logits are made."""
        plain = Scope(ops, self.weights)
        scope = plain._replace(adapting=Adapting(batch.adapters, batch.strengths)) if batch.adapters else plain
        x = self._stack.decode(scope, x, batch, caches, self._own_inputs(scope, x, batch), additions, every_row)
        return self.config.output_norm.forward(plain, x, "output_norm")

    def _own_inputs(self, scope: Scope, x: Rows, batch: Batch) -> Sequence[Rows | None]:
        """Each layer's, if any has one."""
        layers = self._stack.layers
        if self._stack.ngrams:
            parts = iter(scope.ops.split(batch.ngrams, [each.width for each in self._stack.ngrams]))
            return [next(parts) if layer.ngrams else None for layer in layers]
        per_layer = layers[0].embeddings
        return per_layer.inputs(scope, batch.tokens, x, self.config.width, len(layers)) if per_layer else ()

    def _logits(self, ops: Ops, x: Rows) -> Rows:
        logits = ops.linear(x, self.weights["output" if "output" in self.weights else "embedding"])
        if self.config.logit_scale != 1:
            logits = ops.scale(logits, self.config.logit_scale)
        return ops.softcap(logits, self.config.logit_softcap) if self.config.logit_softcap else logits
