"""What the families that mix attention with convolutions or Mamba-2 read alike."""

import math

from relume.models import gguf_config
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.mamba2 import Mamba2
from relume.models.conventions import GGUF
from relume.models.metadata import MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, MAX_TAPS, Metadata
from relume.models.weights import Weights

_KV_HEADS = "attention.head_count_kv"
_NO_LIMIT = (math.inf, {"__float__": "Infinity"}, 1e308)  # as transformers writes it, then and now, and strict JSON


def layer_kinds(settings: Metadata, key: str, kinds: dict[str, str], layers: int | None = None) -> list[str]:
    """A list with a word for each layer, as the values of `kinds`. Its length is checked if `layers` is given."""
    words = settings.get(key)
    length_fits = isinstance(words, list) and 0 < len(words) <= MAX_LAYERS and layers in (None, len(words))
    if not length_fits or not all(isinstance(word, str) and word in kinds for word in words):
        raise settings.invalid(key, f"one of {', '.join(kinds)} for each layer")
    return [kinds[word] for word in words]


def mamba_names(module: str) -> dict[str, str]:
    """Hugging Face's names for the tensors of a Mamba-2 block."""
    names = {"in": "in_proj", "conv1d": "conv1d", "dt.bias": "dt_bias", "a_log": "A_log", "d": "D"}
    names |= {"norm": "norm", "out": "out_proj"}
    return {f"ssm_{role}": f"{module}.{name}" for role, name in names.items()}


def least_step(settings: Metadata, key: str = "time_step_limit") -> float:
    limits = settings.get(key, [0, math.inf])
    if not isinstance(limits, list) or len(limits) != 2 or limits[1] not in _NO_LIMIT:
        raise settings.invalid(key, "a lower limit and Infinity")
    return settings.with_values(**{key: limits[0]}).number(key, zero=True)


def count_groups(settings: Metadata, key: str, heads: int, default: int | None = None) -> int:
    groups = settings.count(key, MAX_HEADS, default)
    if heads % groups:
        raise settings.invalid(key, f"a divisor of the {heads} Mamba heads")
    return groups


def counts_by_layer(keys: Metadata, key: str, most: int) -> list[int]:
    """As `gguf_config.per_layer`, but 0 marks a layer that lacks the block."""
    layers = keys.count("block_count", MAX_LAYERS)
    counts = keys.counts(key, most) if isinstance(keys.get(key), list) else [keys.count(key, most, least=0)] * layers
    if len(counts) != layers:
        raise keys.invalid(key, f"one number, or one for each of {layers} layers")
    return counts


def attention_from_gguf(keys: Metadata, weights: Weights) -> list[SelfAttention | None]:
    """None for each layer of another kind."""
    kv_heads = counts_by_layer(keys, _KV_HEADS, MAX_HEADS)
    attention = gguf_config.read_attention(keys.with_values(**{_KV_HEADS: [count or 1 for count in kv_heads]}), weights)
    return [each if count else None for each, count in zip(attention, kv_heads, strict=True)]


def mamba_from_gguf(keys: Metadata, weights: Weights) -> Mamba2:
    heads = keys.count("ssm.time_step_rank", MAX_HEADS)  # the key has its name from the first Mamba
    head_size, rest = divmod(keys.count("ssm.inner_size", heads * MAX_HEAD_SIZE), heads)
    if rest:
        raise keys.invalid("ssm.inner_size", f"a multiple of the {heads} Mamba heads")
    return Mamba2(
        heads,
        head_size,
        state_size=keys.count("ssm.state_size", MAX_HEAD_SIZE),
        groups=count_groups(keys, "ssm.group_count", heads),
        taps=keys.count("ssm.conv_kernel", MAX_TAPS, least=2),
        norm_epsilon=gguf_config.read_norm(keys).epsilon,
        taps_have_bias=any_layer_has(keys, weights, "ssm_conv1d.bias"),
    )


def any_layer_has(keys: Metadata, weights: Weights, tensor: str) -> bool:
    """For an option that has no key in GGUF."""
    return any(GGUF.layer.format(index) + tensor in weights for index in range(keys.count("block_count", MAX_LAYERS)))
