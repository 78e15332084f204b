"""LFM2 and LFM3 from GGUF, as llama.cpp's converter and Ollama's write them."""

from collections.abc import Sequence
from dataclasses import replace

from relume.models import gguf_config
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.block import FeedForward, Mixer
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.router import Router
from relume.models.blocks.short_conv import ShortConv
from relume.models.conventions import GGUF, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.families.hybrid_config import any_layer_has, attention_from_gguf
from relume.models.metadata import MAX_LAYERS, MAX_TAPS, MAX_WIDTH, Metadata
from relume.models.rope_config import plain_rope
from relume.models.weights import Weights

_SIGMOID = 2  # as `expert_gating_func` numbers it


def lfm2_from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    dense = Dense(weights.height("blk.0.ffn_gate.weight", MAX_WIDTH))  # some of Ollama's files state another width
    return _take_lfm2(keys, weights, "lfm2", [dense] * keys.count("block_count", MAX_LAYERS))


def moe_from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    keys.refuse("expert_gating_func", unless=_SIGMOID)
    preferences, scale = any_layer_has(keys, weights, "exp_probs_b.bias"), keys.number("expert_weights_scale", 1)
    router = Router(sigmoid=True, preferences=preferences, scale=scale)
    leading = keys.count("leading_dense_block_count", MAX_LAYERS, 0, least=0)
    dense = [Dense(inner) for inner in gguf_config.per_layer(keys, "feed_forward_length", MAX_WIDTH)[:leading]]
    experts = gguf_config.read_experts(keys.with_values(expert_gating_func=None))[leading:]
    return _take_lfm2(keys, weights, "lfm2_moe", [*dense, *(replace(each, router=router) for each in experts)])


def lfm3_from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    attention, gated = attention_from_gguf(keys, weights), any_layer_has(keys, weights, "attn_gate.weight")
    for index, slides in enumerate(keys.flags("attention.sliding_window_pattern", len(attention))):
        if each := attention[index]:
            rope = plain_rope(keys, "rope.freq_base_swa", each.head_size) if slides else each.rope
            attention[index] = replace(each, rope=rope, window=each.window * slides, head_gated=gated)
    dense = [Dense(inner) for inner in gguf_config.per_layer(keys, "feed_forward_length", MAX_WIDTH)]
    config = gguf_config.read_decoder(keys, weights, "lfm3", _mixers(keys, weights, attention), dense)
    if any_layer_has(keys, weights, "post_attention_norm.weight"):
        config = replace(config, stack=config.stack.with_layers(branch_norm=gguf_config.read_norm(keys)))
    return take_decoder(config, weights, GGUF)


def _take_lfm2(keys: Metadata, weights: Weights, name: str, feed_forwards: Sequence[FeedForward]) -> DecoderConfig:
    mixers = _mixers(keys, weights, attention_from_gguf(keys, weights))
    config = gguf_config.read_decoder(keys, weights, name, mixers, feed_forwards)
    weights.discard_under("v.", "mm.")  # the tower that Ollama's files of LFM2-VL hold
    last_norm = "output_norm" if "output_norm.weight" in weights else "token_embd_norm"  # the first in Ollama's older
    return take_decoder(config, weights, GGUF.with_names({"output_norm": last_norm}))


def _mixers(keys: Metadata, weights: Weights, attention: Sequence[SelfAttention | None]) -> list[Mixer]:
    width, taps = keys.count("embedding_length", MAX_WIDTH), keys.count("shortconv.l_cache", MAX_TAPS, least=2)
    conv = ShortConv(width, taps, any_layer_has(keys, weights, "shortconv.conv.bias"))
    return [replace(each, head_norm=gguf_config.read_norm(keys)) if each else conv for each in attention]


ARCHITECTURES = {"lfm2": lfm2_from_gguf, "lfm2moe": moe_from_gguf, "lfm3": lfm3_from_gguf}
