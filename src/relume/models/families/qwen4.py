"""Qwen4 from safetensors. The block that drafts further tokens is left unused."""

from collections.abc import Sequence
from dataclasses import replace

from relume.backends.ops import Activation
from relume.models import hf_config
from relume.models.blocks.block import FeedForward
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.ngrams import NgramHash, Ngrams
from relume.models.conventions import take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.families import qwen3_5, qwen4_layers
from relume.models.metadata import MAX_TAPS, MAX_VOCABULARY, MAX_WIDTH, Metadata
from relume.models.weights import Weights

_DEFAULTS = qwen3_5.DEFAULTS | qwen3_5.ROPE_DEFAULTS
_DEFAULTS |= {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "hc_count": 4, "hc_lowrank": 320}
_DEFAULTS |= {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_MOE_DEFAULTS = {"moe_intermediate_size": 512, "num_experts": 512, "num_experts_per_tok": 10, "indexer_n_heads": 4}
_MOST_SHARDS = 1 << 14
_GATES: dict[str, Activation] = {"silu": "silu", "sigmoid": "sigmoid"}
_STREAMS = {"hc_attn": "attn_hyper_connection", "hc_ffn": "mlp_hyper_connection"}
_STREAMS |= {"output_hc": "model.hyper_connection_mixer"}
_PARTS = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_PARTS |= {"inject": "block_inject_weight"}
_NAMES = {
    **{f"{ours}_{part}": f"{theirs}.{name}" for ours, theirs in _STREAMS.items() for part, name in _PARTS.items()},
    **{f"ple_{name}": f"ple.{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    "ple_key": "ple.key_proj",
    "ple_value": "ple.value_proj",
    "indexer.qk_proj.weight": "self_attn.indexer.index_qk_proj.weight",
    "indexer.q_norm.weight": "self_attn.indexer.q_layernorm.weight",
    "indexer.k_norm.weight": "self_attn.indexer.k_layernorm.weight",
}


def dense_from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(_DEFAULTS | {"intermediate_size": 12288, "indexer_n_heads": 16})
    return _take(settings.with_values(ple_layer_ids=[]), weights, "qwen4", hf_config.read_dense(settings))


def moe_from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(_DEFAULTS | _MOE_DEFAULTS)
    shared = Dense(settings.count("shared_expert_intermediate_size", MAX_WIDTH, 512))
    experts = hf_config.read_experts(settings, "moe_intermediate_size", settings.flag("norm_topk_prob", True))
    return _take(settings, weights, "qwen4_moe", [replace(each, shared=shared) for each in experts])


def _take(settings: Metadata, weights: Weights, name: str, feed_forwards: Sequence[FeedForward]) -> DecoderConfig:
    settings.refuse("hidden_act", unless="silu")
    settings.refuse("indexer_kv_heads", unless=1)
    if isinstance(kinds := settings.get("layer_types"), list):  # each of the three names means a sparse layer
        kinds = ["full_attention" if kind in ("indexed_attention", "qwen_sparse_attention") else kind for kind in kinds]
        settings = settings.with_values(layer_types=kinds)
    weights.discard_under("mtp.", "model.mtp.")
    weights.rename("model.language_model.", "model.")
    plain = hf_config.read_decoder(settings, name, qwen3_5.read_mixers(settings), feed_forwards)
    group_size = settings.count("indexer_compress_ratio", qwen4_layers.MAX_GROUP_SIZE)
    numbers = settings.counts("ple_layer_ids", len(feed_forwards), least=1) if "ple_layer_ids" in settings else []
    config = qwen4_layers.assemble(
        plain,
        qwen4_layers.read_streams(settings, "hc_count", "hc_lowrank", plain),
        qwen4_layers.read_indexer(settings, "indexer_n_heads", "indexer_head_dim", "indexer_budget", group_size),
        settings.choice("output_gate_type", _GATES, "silu"),
        {number - 1: _take_ngrams(settings, weights, number - 1) for number in set(numbers)},
    )
    return take_decoder(config, weights, qwen3_5.convention(settings).with_names(_NAMES))


def _take_ngrams(settings: Metadata, weights: Weights, layer: int) -> Ngrams:
    module = f"layers.{layer}.ple.ple_embedding."
    if isinstance(ends := settings.get("eos_token_id"), list) and ends:
        settings = settings.with_values(eos_token_id=ends[0])
    hashing = NgramHash(
        multipliers=weights.take_integers(module + "layer_multipliers"),
        offsets=weights.take_integers(module + "ngram_heads_offsets"),
        sizes=weights.take_integers(module + "ngram_heads_vocab_sizes"),
        boundary=settings.count("eos_token_id", MAX_VOCABULARY, least=0),
    )
    table = f"model.{module}ngram_embedding."
    parts = range(settings.count("split_ngram_parts", _MOST_SHARDS, 512))
    shards = [table + "weight"] if table + "weight" in weights else [f"{table}shard_{part}.weight" for part in parts]
    width = settings.count("ple_embed_dim", MAX_WIDTH, settings.count("hidden_size", MAX_WIDTH))
    columns = width // max(1, len(hashing.sizes))
    taps = settings.count("ple_conv_kernel_size", MAX_TAPS, 4, least=2)
    return qwen4_layers.take_ngrams(weights, shards, columns, hashing, taps)


MODEL_TYPES = {"qwen4_exp_text": moe_from_hf, "qwen4_moe_text": moe_from_hf, "qwen4_text": dense_from_hf}
