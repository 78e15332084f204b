"""The GGUF keys that families share. `keys` are those under the architecture's name."""

from relume.models import settings as limits
from relume.models.config import DecoderConfig, Layer, Mixture
from relume.models.rope import rope_from_gguf
from relume.models.settings import Settings
from relume.models.weights import Weights


def read_config(
    keys: Settings, weights: Weights, architecture: str, *, epsilon_key: str = "attention.layer_norm_rms_epsilon"
) -> DecoderConfig:
    """A Llama-like decoder. If the file has a window or experts, every layer gets them."""
    keys.refuse("attention.causal", unless=True)
    for key in ("pooling_type", "attention.max_alibi_bias", "attention.clamp_kqv", "attention.temperature_scale"):
        keys.refuse(key, unless=0)

    layers = keys.count("block_count", limits.MAX_LAYERS)
    width = keys.count("embedding_length", limits.MAX_WIDTH)
    heads = _uniform(keys, "attention.head_count", layers)
    kv_heads = _uniform(keys, "attention.head_count_kv", layers, heads)
    if heads % kv_heads:
        raise keys.invalid("attention.head_count_kv", f"a divisor of the {heads} attention heads")
    head_size = keys.count("attention.key_length", limits.MAX_HEAD_SIZE, width // heads)
    keys.refuse("attention.value_length", unless=head_size)
    rope_width = keys.count("rope.dimension_count", head_size, head_size)
    if head_size % 2 or rope_width % 2:
        raise keys.invalid("attention.key_length" if head_size % 2 else "rope.dimension_count", "an even number")
    rope, context = rope_from_gguf(keys, weights, rope_width, keys.count("context_length", limits.MAX_CONTEXT))

    mixture = _mixture(keys)
    inner_key = (
        "expert_feed_forward_length" if mixture and "expert_feed_forward_length" in keys else "feed_forward_length"
    )
    window = keys.count("attention.sliding_window", limits.MAX_CONTEXT, 0, least=0)
    return DecoderConfig(
        architecture=architecture,
        vocab_size=weights.height("token_embd.weight", limits.MAX_VOCABULARY),
        width=width,
        context_length=context,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        attention_scale=keys.number("attention.scale", 0, zero=True) or head_size**-0.5,
        norm_epsilon=keys.number(epsilon_key),
        layers=tuple(
            Layer(inner, 0, window, mixture) for inner in _per_layer(keys, inner_key, layers, limits.MAX_WIDTH)
        ),
        ropes=(rope,),
    )


def _mixture(keys: Settings) -> Mixture | None:
    experts = keys.count("expert_count", limits.MAX_EXPERTS, 0, least=0)
    if not experts:
        return None
    keys.refuse("expert_gating_func", unless=1)  # softmax
    return Mixture(experts, keys.count("expert_used_count", experts), keys.flag("expert_weights_norm", True))


def _per_layer(keys: Settings, key: str, layers: int, most: int, default: int | None = None) -> list[int]:
    if not isinstance(keys.get(key), list):
        return [keys.count(key, most, default)] * layers
    if len(counts := keys.counts(key, most, least=1)) != layers:
        raise keys.invalid(key, f"one number, or one for each of {layers} layers")
    return counts


def _uniform(keys: Settings, key: str, layers: int, default: int | None = None) -> int:
    heads, *others = set(_per_layer(keys, key, layers, limits.MAX_HEADS, default))
    if others:
        raise keys.invalid(key, "the same number in every layer")
    return heads
