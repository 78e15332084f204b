"""The blocks that a Hugging Face config.json describes, by the keys that families share. A list has one a layer."""

from collections.abc import Sequence
from dataclasses import replace

from relume.backends.ops import Activation
from relume.models import metadata as limits
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.block import FeedForward, Mixer
from relume.models.blocks.experts import Experts
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.norm import Norm
from relume.models.decoder import DecoderConfig
from relume.models.metadata import Metadata
from relume.models.rope_config import rope_from_hf
from relume.models.stack import Stack

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


def read_decoder(
    settings: Metadata, architecture: str, mixers: Sequence[Mixer], feed_forwards: Sequence[FeedForward | None]
) -> DecoderConfig:
    stack = Stack.of(mixers, feed_forwards, read_norm(settings))
    return DecoderConfig(
        architecture=architecture,
        vocab_size=settings.count("vocab_size", limits.MAX_VOCABULARY),
        width=settings.count("hidden_size", limits.MAX_WIDTH),
        context_length=max([_context(settings), *(rope.stretched_context for rope in stack.ropes)]),
        stack=stack,
        output_norm=read_norm(settings),
    )


def read_norm(settings: Metadata) -> Norm:
    return Norm(settings.with_defaults({"rms_norm_eps": 1e-6}).number("rms_norm_eps"))


def read_attention(
    settings: Metadata, *, layer_type: str | None = None, partial_rope: bool = False, interleaved_axes: bool = False
) -> list[SelfAttention]:
    """With no window, and with the rope of `layer_type` if the config has several."""
    width = settings.count("hidden_size", limits.MAX_WIDTH)
    heads = settings.count("num_attention_heads", limits.MAX_HEADS)
    kv_heads = settings.count("num_key_value_heads", limits.MAX_HEADS, heads)
    if heads % kv_heads:
        raise settings.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    head_size = settings.count("head_dim", limits.MAX_HEAD_SIZE, width // heads)
    if head_size % 2:
        raise settings.invalid("head_dim", "an even head size")

    parameters = rope_parameters(settings, layer_type)
    if not partial_rope:
        parameters.refuse("partial_rotary_factor", unless=1)
    rope_width = int(head_size * parameters.number("partial_rotary_factor", 1))
    if rope_width % 2 or not 0 < rope_width <= head_size:
        raise parameters.invalid(
            "partial_rotary_factor", f"a share of a head's {head_size} columns that is whole pairs"
        )
    rope = rope_from_hf(parameters, rope_width, _context(settings), interleaved_axes)
    return [SelfAttention(heads, kv_heads, head_size, head_size**-0.5, rope)] * count_layers(settings)


def with_windows(settings: Metadata, attention: list[SelfAttention], sliding: list[bool]) -> list[SelfAttention]:
    """`sliding` says which layers have the config's window, unless the config lists them."""
    if "layer_types" in settings:
        sliding = settings.flags("layer_types", len(sliding), off="full_attention", on="sliding_attention")
    window = settings.count("sliding_window", limits.MAX_CONTEXT, 0, least=0)
    return [replace(each, window=window * slides) for each, slides in zip(attention, sliding, strict=True)]


def read_dense(settings: Metadata, activation_key: str = "hidden_act") -> list[Dense]:
    inner = settings.count("intermediate_size", limits.MAX_WIDTH)
    return [Dense(inner, _activation(settings, activation_key))] * count_layers(settings)


def read_experts(settings: Metadata, inner_key: str, renormalise: bool) -> list[Experts]:
    count = settings.count(
        "num_local_experts" if "num_local_experts" in settings else "num_experts", limits.MAX_EXPERTS
    )
    used, inner = settings.count("num_experts_per_tok", count), settings.count(inner_key, limits.MAX_WIDTH)
    return [Experts(count, used, inner, _activation(settings, "hidden_act"), renormalise)] * count_layers(settings)


def count_layers(settings: Metadata) -> int:
    return settings.count("num_hidden_layers", limits.MAX_LAYERS)


def rope_parameters(settings: Metadata, layer_type: str | None = None) -> Metadata:
    """`rope_parameters`, or its older spelling: `rope_scaling` with some keys beside it."""
    newer, older = (
        section.section(layer_type) if layer_type and layer_type in section else section
        for section in map(settings.section, ("rope_parameters", "rope_scaling"))
    )
    # Model cards tell users to add `rope_scaling` by hand, so a config can have both.
    rope = older if settings.get("rope_scaling") else newer
    if "rope_theta" not in rope:
        stated = newer if "rope_theta" in newer else settings.with_defaults({"rope_theta": 10000})
        rope = rope.with_defaults({"rope_theta": stated.number("rope_theta")})
    beside = ("partial_rotary_factor", "original_max_position_embeddings", "mrope_section")
    return rope.with_defaults({key: newer.get(key, settings.get(key)) for key in beside})


def _activation(settings: Metadata, key: str) -> Activation:
    return settings.with_defaults({"hidden_act": "silu"}).choice(key, ACTIVATIONS)


def _context(settings: Metadata) -> int:
    return settings.count("max_position_embeddings", limits.MAX_CONTEXT)
