"""Gemma 4 from GGUF, as llama.cpp's converter and Ollama's write it."""

from collections.abc import Sequence
from dataclasses import replace

from relume.models import gguf_config
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.block import FeedForward
from relume.models.blocks.dense_with_experts import DenseWithExperts
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.layer_embeddings import LayerEmbeddings
from relume.models.blocks.router import Router
from relume.models.conventions import GGUF, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.families.gemma4_layers import as_gemma4, sharing_caches
from relume.models.metadata import MAX_CONTEXT, MAX_HEAD_SIZE, MAX_WIDTH, Metadata
from relume.models.rope_config import plain_rope
from relume.models.weights import Weights

_OLLAMA_SCALES = "ffn_gate_inp.per_expert_scale"


def from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    weights.discard_under("v.", "a.", "mm.", "model.vision_tower.")  # Ollama's files hold the towers too
    convention = GGUF.with_names(
        {"ffn_down_exps.scale": _OLLAMA_SCALES} if "blk.0." + _OLLAMA_SCALES in weights else {}
    )
    size = keys.count("embedding_length_per_layer_input", MAX_WIDTH, 0, least=0)
    # No key says whose pictures are causal: it is those of the models with per-layer embeddings.
    attention = read_attention(keys, weights, mutual_pictures=not size)
    attention = sharing_caches(attention, keys, "attention.shared_kv_layers", weights, convention)
    config = gguf_config.read_decoder(keys, weights, "gemma4", attention, _feed_forwards(keys, weights))
    embeddings = LayerEmbeddings(size, config.output_norm, "gelu_tanh") if size else None
    return take_decoder(as_gemma4(config, keys, embeddings), weights, convention)


def read_attention(keys: Metadata, weights: Weights, mutual_pictures: bool) -> list[SelfAttention]:
    """The keys without a suffix are the full layers'."""
    norm, blocks = gguf_config.read_norm(keys), gguf_config.read_attention(keys, weights)
    sliding = keys.flags("attention.sliding_window_pattern", len(blocks))
    size = keys.count("attention.key_length_swa", MAX_HEAD_SIZE)
    if size % 2:
        raise keys.invalid("attention.key_length_swa", "an even number")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        keys.refuse(key, unless=size)
    rope, window = plain_rope(keys, "rope.freq_base_swa", size), keys.count("attention.sliding_window", MAX_CONTEXT)
    full_layers = [GGUF.layer.format(index) for index, slides in enumerate(sliding) if not slides]
    has_values = any(f"{layer}{name}.weight" in weights for layer in full_layers for name in ("attn_v", "attn_qkv"))
    blocks = [
        replace(block, head_size=size, rope=rope, window=window, sees_ahead=mutual_pictures)
        if slides
        else replace(block, window=0, values_from="own" if has_values else "keys", sees_ahead=False)
        for block, slides in zip(blocks, sliding, strict=True)
    ]
    return [replace(each, scale=1.0, head_norm=norm, value_norm=replace(norm, weighted=False)) for each in blocks]


def _feed_forwards(keys: Metadata, weights: Weights) -> Sequence[FeedForward]:
    dense = [Dense(inner, "gelu_tanh") for inner in gguf_config.per_layer(keys, "feed_forward_length", MAX_WIDTH)]
    if not keys.get("expert_count"):
        return dense
    inner = weights.height("blk.0.ffn_down_exps.weight", MAX_WIDTH, axis=-1)
    keys = keys.with_defaults({"expert_feed_forward_length": inner})  # Ollama's converter may leave it out
    experts = [
        replace(each, router=Router(learned_scales=True)) for each in gguf_config.read_experts(keys, "gelu_tanh")
    ]
    return [DenseWithExperts(*both, gguf_config.read_norm(keys)) for both in zip(dense, experts, strict=True)]


ARCHITECTURES = {"gemma4": from_gguf}
