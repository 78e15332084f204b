"""The blocks that a GGUF describes, by the keys that families share. A list has one a layer.

`keys` are those under the architecture's name.
"""

from collections.abc import Sequence

from relume.backends.ops import Activation
from relume.models import metadata as limits
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.block import FeedForward, Mixer
from relume.models.blocks.experts import Experts
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.norm import Norm
from relume.models.decoder import DecoderConfig
from relume.models.metadata import Metadata
from relume.models.rope_config import rope_from_gguf
from relume.models.stack import Stack
from relume.models.weights import Weights


def read_decoder(
    keys: Metadata,
    weights: Weights,
    architecture: str,
    mixers: Sequence[Mixer],
    feed_forwards: Sequence[FeedForward | None],
    norm: Norm | None = None,
) -> DecoderConfig:
    keys.refuse("attention.causal", unless=True)
    for key in ("pooling_type", "attention.max_alibi_bias", "attention.clamp_kqv", "attention.temperature_scale"):
        keys.refuse(key, unless=0)
    norm = norm or read_norm(keys)
    stack = Stack.of(mixers, feed_forwards, norm)
    return DecoderConfig(
        architecture=architecture,
        vocab_size=weights.height("token_embd.weight", limits.MAX_VOCABULARY),
        width=keys.count("embedding_length", limits.MAX_WIDTH),
        context_length=max([_context(keys), *(rope.stretched_context for rope in stack.ropes)]),
        stack=stack,
        output_norm=norm,
    )


def read_norm(keys: Metadata) -> Norm:
    return Norm(keys.number("attention.layer_norm_rms_epsilon"))


def read_attention(
    keys: Metadata, weights: Weights, *, interleaved_axes: bool = False, whole_pairs: bool = True
) -> list[SelfAttention]:
    """If the file has a window, every layer gets it."""
    width = keys.count("embedding_length", limits.MAX_WIDTH)
    heads = per_layer(keys, "attention.head_count", limits.MAX_HEADS)
    kv_key = "attention.head_count_kv"
    kv_heads = per_layer(keys, kv_key, limits.MAX_HEADS) if kv_key in keys else heads
    for count, kv_count in zip(heads, kv_heads, strict=True):
        if count % kv_count:
            raise keys.invalid(kv_key, f"a divisor of the {count} attention heads")
    head_size = keys.count("attention.key_length", limits.MAX_HEAD_SIZE, width // heads[0])
    keys.refuse("attention.value_length", unless=head_size)
    rope_width = keys.count("rope.dimension_count", head_size, head_size)
    if head_size % 2 or rope_width % 2:
        raise keys.invalid("attention.key_length" if head_size % 2 else "rope.dimension_count", "an even number")
    rope = rope_from_gguf(keys, weights, rope_width, _context(keys), interleaved_axes, whole_pairs)
    scale = keys.number("attention.scale", 0, zero=True) or head_size**-0.5
    window = keys.count("attention.sliding_window", limits.MAX_CONTEXT, 0, least=0)
    return [SelfAttention(*counts, head_size, scale, rope, window) for counts in zip(heads, kv_heads, strict=True)]


def read_feed_forwards(keys: Metadata, activation: Activation = "silu") -> Sequence[Dense | Experts]:
    """If the file has experts, every layer gets them."""
    if keys.count("expert_count", limits.MAX_EXPERTS, 0, least=0):
        return read_experts(keys, activation)
    return [Dense(inner, activation) for inner in per_layer(keys, "feed_forward_length", limits.MAX_WIDTH)]


def read_experts(keys: Metadata, activation: Activation = "silu") -> list[Experts]:
    keys.refuse("expert_gating_func", unless=1)  # softmax
    count = keys.count("expert_count", limits.MAX_EXPERTS)
    used, renormalise = keys.count("expert_used_count", count), keys.flag("expert_weights_norm", True)
    inner_key = "expert_feed_forward_length" if "expert_feed_forward_length" in keys else "feed_forward_length"
    widths = per_layer(keys, inner_key, limits.MAX_WIDTH)
    return [Experts(count, used, inner, activation, renormalise) for inner in widths]


def per_layer(keys: Metadata, key: str, most: int) -> list[int]:
    layers = keys.count("block_count", limits.MAX_LAYERS)
    if not isinstance(keys.get(key), list):
        return [keys.count(key, most)] * layers
    if len(counts := keys.counts(key, most, least=1)) != layers:
        raise keys.invalid(key, f"one number, or one for each of {layers} layers")
    return counts


def _context(keys: Metadata) -> int:
    return keys.count("context_length", limits.MAX_CONTEXT)
