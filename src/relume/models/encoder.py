"""A model that reads whole texts: an embedding and a stack with no cache, and a head for what is pooled of its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from relume.backends.ops import Matrix, Ops, Rows, Vector
from relume.models.blocks.block import Scope
from relume.models.blocks.norm import Norm
from relume.models.blocks.packed_attention import PackedAttention
from relume.models.blocks.projection import Projection
from relume.models.stack import Stack
from relume.types.settings import require

if TYPE_CHECKING:
    from relume.formats.rows import SourceRows
    from relume.models.conventions import Taker

Task: TypeAlias = Literal["embed", "rerank"]
# As sentence-transformers spells them.
PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True, slots=True)
class EncoderConfig:
    """An encoder as data, whatever file it came from."""

    architecture: str
    vocab_size: int
    width: int
    context_length: int
    stack: Stack
    input_norm: Norm | None = None
    output_norm: Norm | None = None
    learned_positions: bool = False
    token_types: int = 0  # with two, the second text of a pair has its own
    embedding_scale: float = 1.0
    causal: bool = False  # a decoder's layers, in which no token sees a later one
    pooling: tuple[PoolingMode, ...] = ()  # side by side; none if the model's files do not say
    head: tuple[Projection, ...] = ()

    @property
    def output_width(self) -> int:
        return self.head[-1].outputs if self.head else self.width * max(len(self.pooling), 1)

    def head_takes(self, modes: Sequence[PoolingMode]) -> bool:
        """Whether the dense layers, if there are any, fit these poolings' rows laid end to end."""
        return not self.head or self.head[0].inputs == len(modes) * self.width

    def pooled_by(self, mode: PoolingMode | None) -> "EncoderConfig":
        """With `mode` in place of the model's own pooling, unless it is None."""
        if mode is None:
            return self
        require(self.head_takes([mode]), "this model's dense layers need its own pooling; leave --pooling out")
        return replace(self, pooling=(mode,))

    def take(self, take: "Taker", unused_positions: int = 0) -> None:
        """All but the head. RoBERTa's table of positions starts with rows that only padding uses."""
        take.keep_matrix("embedding", [take.rows("token_embd.weight", self.vocab_size, self.width)])
        if self.learned_positions:
            table = take.rows("position_embd.weight", unused_positions + self.context_length, self.width)
            take.keep_matrix("positions", [table.section(unused_positions, self.context_length)])
        if self.token_types:
            take.keep_matrix("types", [_token_types(take)])
        if self.input_norm:
            self.input_norm.take(take, "input_norm", "token_embd_norm")
        self.stack.take(take)
        if self.output_norm:
            self.output_norm.take(take, "output_norm", "output_norm")


def _token_types(take: "Taker") -> "SourceRows":
    name = "token_types.weight"
    take.squeeze(name)  # a GGUF drops the dimension of a single type
    several = take.weights.rank(take.spell(name)) > 1
    return take.rows(name, take.height(name), take.width) if several else take.rows(name, take.width)


class Text(NamedTuple):
    """One input of a pass."""

    tokens: Sequence[int]
    second: int = 0  # where the second text of a pair starts; 0 if there is none


class Encoder:
    def __init__(self, config: EncoderConfig, weights: Mapping[str, Matrix | Vector]) -> None:
        self.config, self.weights = config, weights
        self._windows = sorted({cast(PackedAttention, layer.mixer).window for layer in config.stack.layers})

    def inputs(self, texts: Sequence[Text], wanted: Sequence[int] = ()) -> list[NDArray[np.int32]]:
        """What `forward` takes, for texts that lie end to end with no padding."""
        lengths = np.array([len(text.tokens) for text in texts], np.int32)
        ends = lengths.cumsum(dtype=np.int32)
        rows, first = np.arange(ends[-1], dtype=np.int32), (ends - lengths).repeat(lengths)
        positions, last = rows - first, rows if self.config.causal else ends.repeat(lengths) - 1
        paired = self.config.token_types > 1
        seconds = np.repeat([text.second if paired and text.second else len(text.tokens) for text in texts], lengths)
        return [
            np.concatenate([text.tokens for text in texts]).astype(np.int32),
            (positions >= seconds).astype(np.int32),
            positions,
            positions[:, None],  # for rope, which may have several axes
            first,
            *(np.minimum(last, rows + (window - 1)) if window else last for window in self._windows),
            *([np.array(wanted, np.int32)] if wanted else []),
        ]

    def forward(
        self, ops: Ops, tokens: Rows, types: Rows, indices: Rows, positions: Rows, first: Rows, *rest: Rows
    ) -> Rows:
        """The last hidden rows: all of them, or those that `inputs` was told are wanted."""
        config, scope = self.config, Scope(ops, self.weights)
        x = ops.embed(self.weights["embedding"], tokens)
        if config.embedding_scale != 1:
            x = ops.scale(x, config.embedding_scale)
        if config.token_types:
            x = ops.add(x, ops.embed(self.weights["types"], types))
        if config.learned_positions:
            x = ops.add(x, ops.embed(self.weights["positions"], indices))
        if config.input_norm:
            x = config.input_norm.forward(scope, x, "input_norm")
        spans = {window: (first, last) for window, last in zip(self._windows, rest, strict=False)}
        x = config.stack.encode(scope, x, positions, spans, wanted=rest[-1] if len(rest) > len(spans) else None)
        return config.output_norm.forward(scope, x, "output_norm") if config.output_norm else x

    def head(self, ops: Ops, pooled: Rows) -> Rows:
        for index, projection in enumerate(self.config.head):
            pooled = projection.forward(Scope(ops, self.weights, f"head.{index}."), pooled)
        return pooled
