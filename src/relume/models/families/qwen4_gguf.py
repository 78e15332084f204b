"""Qwen4 from GGUF."""

from dataclasses import replace

from relume.models import gguf_config
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.ngrams import NgramHash, Ngrams
from relume.models.conventions import GGUF, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.families import qwen3_5_gguf, qwen4_layers
from relume.models.metadata import MAX_TAPS, MAX_VOCABULARY, MAX_WIDTH, Metadata
from relume.models.weights import Weights

_GROUP_SIZES = "attention.compress_ratios"
_USUAL_GROUP_SIZE = 4


def from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    keys = qwen3_5_gguf.decoder_alone(keys, weights)
    shared = Dense(keys.count("expert_shared_feed_forward_length", MAX_WIDTH))
    experts = [replace(each, shared=shared) for each in gguf_config.read_experts(keys)]
    plain = gguf_config.read_decoder(keys, weights, "qwen4_moe", qwen3_5_gguf.read_mixers(keys, weights), experts)
    streams = qwen4_layers.read_streams(keys, "hyper_connection.count", "hyper_connection.low_rank", plain)
    indexer = keys.under("attention.indexer."), "head_count", "key_length", "top_k", _group_size(keys, plain)
    with_ngrams = keys.counts("ple.layers", len(experts) - 1) if "ple.layers" in keys else []
    if len(with_ngrams) > 1:
        raise keys.invalid("ple.layers", "one layer, as the file has one table")
    ngrams = {layer: _take_ngrams(keys, weights) for layer in with_ngrams}
    config = qwen4_layers.assemble(plain, streams, qwen4_layers.read_indexer(*indexer), "sigmoid", ngrams)
    return take_decoder(config, weights, GGUF)


def _group_size(keys: Metadata, plain: DecoderConfig) -> int:
    by_layer = zip(plain.stack.layers, keys.counts(_GROUP_SIZES, qwen4_layers.MAX_GROUP_SIZE), strict=False)
    sizes = {size for layer, size in by_layer if layer.mixer.rope}
    if len(sizes) != 1:
        raise keys.invalid(_GROUP_SIZES, "the same number for each attention layer")
    return sizes.pop() or _USUAL_GROUP_SIZE  # llama.cpp's converter writes zeros under a newer transformers


def _take_ngrams(keys: Metadata, weights: Weights) -> Ngrams:
    columns, keys = keys.count("embedding_length_per_layer_input", MAX_WIDTH), keys.under("ple.")
    hashing = NgramHash(
        multipliers=tuple(keys.counts("layer_multipliers", 2**63 - 1)),
        offsets=tuple(keys.counts("head_offsets", qwen4_layers.MAX_TABLE_ROWS)),
        sizes=tuple(keys.counts("head_vocab_sizes", qwen4_layers.MAX_TABLE_ROWS)),
        boundary=keys.count("eos_token_id", MAX_VOCABULARY, least=0),
    )
    taps = keys.count("conv_kernel", MAX_TAPS, least=2)
    return qwen4_layers.take_ngrams(weights, ["per_layer_token_embd.weight"], columns, hashing, taps)


ARCHITECTURES = {"qwen4exp": from_gguf}
