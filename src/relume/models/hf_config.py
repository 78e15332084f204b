"""The part of a Hugging Face config.json that families share."""

from relume.backends.ops import Activation
from relume.models import settings as limits
from relume.models.config import DecoderConfig, Layer, Mixture
from relume.models.rope import rope_from_hf
from relume.models.settings import Settings

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


def read_config(
    settings: Settings,
    architecture: str,
    *,
    activation_key: str = "hidden_act",
    layer_type: str | None = None,
    partial_rope: bool = False,
) -> DecoderConfig:
    """A Llama-like decoder, with the rope of `layer_type` if the config has several."""
    settings = settings.with_defaults({"hidden_act": "silu", "rms_norm_eps": 1e-6})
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
    rope, context = rope_from_hf(parameters, rope_width, settings.count("max_position_embeddings", limits.MAX_CONTEXT))

    layer = Layer(settings.count("intermediate_size", limits.MAX_WIDTH))
    return DecoderConfig(
        architecture=architecture,
        vocab_size=settings.count("vocab_size", limits.MAX_VOCABULARY),
        width=width,
        context_length=context,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        attention_scale=head_size**-0.5,
        norm_epsilon=settings.number("rms_norm_eps"),
        layers=(layer,) * settings.count("num_hidden_layers", limits.MAX_LAYERS),
        ropes=(rope,),
        activation=settings.choice(activation_key, ACTIVATIONS),
    )


def rope_parameters(settings: Settings, layer_type: str | None = None) -> Settings:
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
    beside = ("partial_rotary_factor", "original_max_position_embeddings")
    return rope.with_defaults({key: newer.get(key, settings.get(key)) for key in beside})


def read_windows(settings: Settings, sliding: list[bool]) -> list[int]:
    """Each layer's window. `sliding` says which layers have one, unless the config lists them."""
    if "layer_types" in settings:
        sliding = settings.flags("layer_types", len(sliding), off="full_attention", on="sliding_attention")
    window = settings.count("sliding_window", limits.MAX_CONTEXT, 0, least=0)
    return [window if slides else 0 for slides in sliding]


def read_mixture(settings: Settings, renormalise: bool) -> Mixture:
    key = "num_local_experts" if "num_local_experts" in settings else "num_experts"
    experts = settings.count(key, limits.MAX_EXPERTS)
    return Mixture(experts, settings.count("num_experts_per_tok", experts), renormalise)
