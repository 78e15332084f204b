"""Qwen4, also sold as Qwen3.8-Flash-Next, from either format.

It is Qwen3.5 with several residual streams, sparse attention, and embeddings of n-grams in a layer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import NamedTuple

from relume.backends.ops import LONGEST_NGRAM, Activation
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.block import Mixer
from relume.models.blocks.delta_net import DeltaNet
from relume.models.blocks.ngrams import NgramHash, Ngrams
from relume.models.blocks.sparse_attention import SparseAttention
from relume.models.blocks.streams import Streams
from relume.models.decoder import DecoderConfig
from relume.models.metadata import MAX_CONTEXT, MAX_HEAD_SIZE, MAX_HEADS, MAX_TAPS, MAX_WIDTH, Metadata
from relume.models.stack import Stack
from relume.models.stream_layer import StreamLayer
from relume.models.weights import Weights
from relume.types.errors import ModelError

MAX_STREAMS = 16
MAX_GROUP_SIZE = 64
MAX_TABLE_ROWS = 1 << 40


class Indexer(NamedTuple):
    heads: int
    head_size: int
    group_size: int
    groups: int


def read_indexer(settings: Metadata, heads: str, head_size: str, budget: str, group_size: int) -> Indexer:
    """The strings are keys."""
    groups, rest = divmod(settings.count(budget, MAX_CONTEXT), group_size)
    if rest:
        raise settings.invalid(budget, f"a multiple of the {group_size} tokens in a group")
    return Indexer(settings.count(heads, MAX_HEADS), settings.count(head_size, MAX_HEAD_SIZE), group_size, groups)


def read_streams(settings: Metadata, count: str, rank: str, plain: DecoderConfig) -> Streams:
    streams, gate_rank = settings.count(count, MAX_STREAMS, least=2), settings.count(rank, MAX_WIDTH)
    return Streams(plain.output_norm.epsilon, count=streams, width=plain.width, rank=gate_rank)


def take_ngrams(weights: Weights, shards: Sequence[str], columns: int, hashing: NgramHash, taps: int) -> Ngrams:
    """The table's shards stay in the model's files."""
    lengths, heads = len(hashing.multipliers) - 1, len(hashing.sizes)
    table = tuple(map(weights.name_in_file, shards))
    if len(set(map(weights.type_of, shards))) > 1:
        raise ModelError("The shards of the model's n-gram table differ in type; download it again.")
    rows = sum(weights.take_rows(shard, weights.height(shard, MAX_TABLE_ROWS), columns).rows for shard in shards)
    if not (0 < lengths < LONGEST_NGRAM and 0 < heads == len(hashing.offsets) <= MAX_HEADS and heads % lengths == 0):
        raise ModelError("The model's n-gram hashes do not fit each other; download it again.")
    if not all(0 <= start < start + size <= rows for start, size in zip(hashing.offsets, hashing.sizes, strict=True)):
        raise ModelError(f"The model's n-gram hashes do not fit the {rows:,} rows of its table; download it again.")
    ngrams = Ngrams(hashing, table, heads * columns, taps)
    if ngrams.reach > MAX_TAPS:
        raise ModelError(f"The model's n-gram convolution spans {ngrams.reach} tokens, and Relume runs {MAX_TAPS}.")
    return ngrams


def assemble(
    plain: DecoderConfig, streams: Streams, indexer: Indexer, gate: Activation, ngrams: Mapping[int, Ngrams]
) -> DecoderConfig:
    """`plain` is the model as if it were Qwen3.5, and `ngrams` go by their layer's index."""
    layers = []
    for index, layer in enumerate(plain.stack.layers):
        mixer: Mixer = layer.mixer
        own = ngrams.get(index)
        if isinstance(mixer, DeltaNet):
            mixer = replace(mixer, gate=gate, spare_state=(own.reach - 1) * streams.count * plain.width if own else 0)
        elif own:
            raise ModelError(f"The model has n-grams in layer {index}, which is not recurrent; check its config.")
        else:
            assert isinstance(mixer, SelfAttention)
            mixer = _sparse(mixer, indexer)
        assert layer.feed_forward
        layers.append(StreamLayer(mixer, layer.feed_forward, streams, ngrams=own, first=index == 0))
    return replace(plain, stack=Stack(tuple(layers)), output_norm=streams)


def _sparse(attention: SelfAttention, indexer: Indexer) -> SparseAttention:
    if not attention.rope or 2 * len(attention.rope.frequencies) > indexer.head_size or attention.window:
        raise ModelError("The model's indexer is narrower than its rope, or has a window; check its config.")
    return SparseAttention(
        **{field.name: getattr(attention, field.name) for field in fields(attention)},
        index_heads=indexer.heads,
        index_size=indexer.head_size,
        group_size=indexer.group_size,
        groups=indexer.groups,
    )
