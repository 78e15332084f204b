"""Rope frequencies and their scalings, from either format's keys."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from relume.models.blocks.rope import Rope
from relume.models.metadata import MAX_CONTEXT, MAX_HEAD_SIZE, MAX_NUMBER, Metadata
from relume.models.weights import Weights
from relume.types.errors import ModelError

Floats = NDArray[np.float64]

_HF_KINDS = {
    **{kind: kind for kind in ("default", "linear", "llama3", "yarn", "longrope")},
    "su": "longrope",
    "mrope": "default",
    "dynamic": "default",  # it changes nothing until past max_position_embeddings, where the context ends
}
_HF_KEYS = (
    *("type", "rope_type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"),
    *("finetuned", "attn_factor"),
    *("factor", "attention_factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "short_factor", "long_factor"),
)
_GGUF_KINDS = {kind: kind for kind in ("none", "linear", "yarn", "longrope")}


def plain_rope(settings: Metadata, base_key: str, width: int) -> Rope:
    return Rope(_stored(_frequencies(_base(settings, base_key), width)), (0,) * (width // 2))


def proportional_rope(rope: Metadata, head_size: int) -> Rope:
    """Gemma 4's. Only a share of the pairs turn, but they lie and turn as if all did."""
    rope.refuse_all_but(("rope_type", "rope_theta", "partial_rotary_factor", "factor"))
    frequencies = _frequencies(_base(rope, "rope_theta", default=None), head_size) / rope.number("factor", 1)
    frequencies[int(rope.number("partial_rotary_factor", 1) * head_size // 2) :] = 0
    return Rope(_stored(frequencies), (0,) * (head_size // 2))


def rope_from_hf(rope: Metadata, width: int, context: int, interleaved_axes: bool = False) -> Rope:
    """The rope that turns `width` columns of a head. `context` is the one that the config states."""
    rope.refuse_all_but(_HF_KEYS)
    rope.refuse("mrope_interleaved", unless=interleaved_axes)
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", _HF_KINDS, "default")
    if kind == "yarn" and "long_factor" in rope:
        kind = "longrope"  # as early Phi-3 configs spell it
    base = _base(rope, "rope_theta", default=None)
    frequencies, axes = _frequencies(base, width), _axes(rope, "mrope_section", width, interleaved_axes)
    original = rope.count("original_max_position_embeddings", MAX_CONTEXT, context, least=2)
    scale, stretched = 1.0, 0
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        turns = frequencies * original / math.tau
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns >= low).astype(np.float64)
        frequencies *= kept + (1 - kept) / rope.number("factor")
    elif kind == "yarn":
        factor = rope.number("factor", context / original)
        betas = rope.number("beta_fast", 32), rope.number("beta_slow", 1)
        frequencies = _yarn(base, width, factor, original, betas, rope.flag("truncate", True))
        above, below = rope.number("mscale", 0, zero=True), rope.number("mscale_all_dim", 0, zero=True)
        scale = yarn_scale(factor, above) / yarn_scale(factor, below) if above and below else yarn_scale(factor)
        scale = rope.number("attention_factor", scale * rope.number("attn_factor", 1))
        stretched = _stretched(original, factor)
    elif kind == "longrope":
        factor = max(rope.number("factor", context / original), 1)
        scale = rope.number("attention_factor", math.sqrt(1 + math.log(factor) / math.log(original)))
        short, long = (frequencies / rope.numbers(key, width // 2) for key in ("short_factor", "long_factor"))
        return Rope(_stored(short), axes, scale, _stored(long), original)
    return Rope(_stored(frequencies), axes, scale, stretched_context=stretched)


def rope_from_gguf(
    keys: Metadata, weights: Weights, width: int, context: int, interleaved_axes: bool, whole_pairs: bool = True
) -> Rope:
    """As `rope_from_hf`. Llama 3's scaling and LongRoPE come as tensors of divisors.

    No key says whether YaRN's ramp starts and ends at `whole_pairs`.
    """
    keys.refuse("rope.scaling.yarn_ext_factor", unless=1)
    keys.refuse("rope.scaling.yarn_log_multiplier", unless=0)
    kind = keys.choice("rope.scaling.type", _GGUF_KINDS, "linear")
    base = _base(keys, "rope.freq_base")
    frequencies, axes = _frequencies(base, width), _axes(keys, "rope.dimension_sections", width, interleaved_axes)
    original = keys.count("rope.scaling.original_context_length", MAX_CONTEXT, 0, least=0) or context
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0, zero=True), zero=True) or 1
    scale, stretched = keys.number("rope.scaling.attn_factor", 1), 0
    if kind == "longrope" or "rope_factors_long.weight" in weights:
        short, long = (frequencies / _divisors(weights, f"rope_factors_{n}.weight", width) for n in ("short", "long"))
        return Rope(_stored(short), axes, scale, _stored(long), original)
    if kind == "linear":
        frequencies /= factor
    elif kind == "yarn":
        betas = keys.number("rope.scaling.yarn_beta_fast", 32), keys.number("rope.scaling.yarn_beta_slow", 1)
        frequencies = _yarn(base, width, factor, original, betas, whole_pairs)
        # One key holds either `attention_factor`, a whole scale, or `attn_factor`, which damps the usual one.
        stored = keys.number("rope.scaling.yarn_attn_factor", 1)
        scale *= stored if stored > 1 else stored * yarn_scale(factor)
        stretched = _stretched(original, factor)
    if "rope_freqs.weight" in weights:
        frequencies /= _divisors(weights, "rope_freqs.weight", width)
    return Rope(_stored(frequencies), axes, scale, stretched_context=stretched)


def _base(settings: Metadata, key: str, default: float | None = 10000) -> float:
    if (base := settings.number(key, default)) <= 1:
        raise settings.invalid(key, "a number above 1")
    return base


def _frequencies(base: float, width: int) -> Floats:
    return np.power(base, -np.arange(0, width, 2) / width)


def _stored(frequencies: Floats) -> tuple[float, ...]:
    return tuple(frequencies.astype(np.float32).tolist())


def _axes(settings: Metadata, key: str, width: int, interleaved: bool) -> tuple[int, ...]:
    """M-RoPE gives time, height and width a section of the pairs each: in one run, or dealt out in turn."""
    sections = settings.counts(key, MAX_HEAD_SIZE) if key in settings else [width // 2]
    if interleaved and len(sections) >= 3 and not any(sections[3:]):  # time gets whatever the other two leave
        return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(width // 2))
    if sum(sections[:3]) != width // 2 or any(sections[3:]):
        raise settings.invalid(key, f"three counts that sum to {width // 2}")
    return tuple(axis for axis, pairs in enumerate(sections) for _ in range(pairs))


def _divisors(weights: Weights, name: str, width: int) -> NDArray[np.float32]:
    divisors = weights.take_values(name, width // 2)
    if not np.all(divisors >= 1 / MAX_NUMBER):
        raise ModelError(f"Tensor {name!r} must hold positive numbers; download the model again.")
    return divisors


def _yarn(base: float, width: int, factor: float, original: int, betas: Sequence[float], truncate: bool) -> Floats:
    """Pairs that turn often in the original context keep their speed; those that turn rarely slow by `factor`."""
    first, last = (width / 2 * math.log(original / (turns * math.tau), base) for turns in betas)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    slowed = np.clip((np.arange(width // 2) - first) / (last - first or 0.001), 0, 1)
    frequencies: Floats = _frequencies(base, width) * (1 - slowed + slowed / factor)
    return frequencies


def yarn_scale(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _stretched(original: int, factor: float) -> int:
    """Qwen's instructions for YaRN add the scaling and leave the stated context as it was."""
    return min(int(original * factor), MAX_CONTEXT)
