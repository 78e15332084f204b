"""A vision tower as data, and the settings that all families read alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from relume.backends.ops import Activation
from relume.models import settings as limits
from relume.models.hf_config import ACTIVATIONS
from relume.models.settings import Settings

MAX_SIDE = 8192  # of a tile or a scaled picture, in pixels
MAX_PATCH = 128
MAX_MERGE = 16

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's filters
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}


@dataclass(frozen=True, slots=True)
class TowerConfig:
    """It holds only what JSON can."""

    family: str
    width: int
    heads: int
    layers: int
    patch_size: int
    norm_epsilon: float
    activation: Activation
    mean: Sequence[float]  # of red, green and blue, from 0 to 1
    std: Sequence[float]
    resample: int
    output_width: int = 0  # the decoder's width
    norm: Literal["rms", "layer"] = "layer"
    tile_size: int = 0  # the side of the square that the tower takes; 0 if it takes any shape
    merge: int = 1  # a token stands for a square of patches with this side
    scaled_side: int = 0  # what a picture's longer side (Idefics3) or shorter side (LLaVA) is scaled to
    # Qwen2-VL's:
    pixel_range: Sequence[int] = ()
    frames: int = 1  # how often a patch holds each of its channels
    window: int = 0  # the side, in patches, of the squares that attention stays within...
    full_layers: Sequence[int] = ()  # ...but for these layers


def from_hf(family: str, vision: Settings, images: Settings) -> TowerConfig:
    """`vision` is config.json's `vision_config`, and `images` the image processor's settings."""
    for key in ("do_resize", "do_rescale", "do_normalize"):
        images.refuse(key, unless=True)
    if abs(images.number("rescale_factor", 1 / 255) * 255 - 1) > 1e-6:
        raise images.invalid("rescale_factor", "1/255")
    return TowerConfig(
        family,
        *_width_and_heads(vision, "hidden_size", "num_attention_heads"),
        layers=vision.count("num_hidden_layers", limits.MAX_LAYERS),
        patch_size=vision.count("patch_size", MAX_PATCH),
        norm_epsilon=vision.number("layer_norm_eps", 1e-6),
        activation=vision.choice("hidden_act", ACTIVATIONS),
        resample=images.count("resample", 5, least=0),
        **_colours(images),
    )


def from_gguf(family: str, clip: Settings, resample: int) -> TowerConfig:
    """`clip` holds an mmproj's keys under "clip."."""
    keys = clip.under("vision.")
    other: Activation = "silu" if clip.flag("use_silu", False) else "quick_gelu"
    return TowerConfig(
        family,
        *_width_and_heads(keys, "embedding_length", "attention.head_count"),
        layers=keys.count("block_count", limits.MAX_LAYERS),
        patch_size=keys.count("patch_size", MAX_PATCH),
        norm_epsilon=keys.number("attention.layer_norm_epsilon"),
        activation="gelu_tanh" if clip.flag("use_gelu", False) else other,
        resample=resample,
        **_colours(keys),
    )


def read_tile_size(settings: Settings, config: TowerConfig, merge: int = 1) -> int:
    size = settings.count("image_size", MAX_SIDE, least=config.patch_size)
    if size // config.patch_size % merge:
        raise settings.invalid("image_size", f"a size whose patches merge in squares of {merge}")
    return size


def _width_and_heads(settings: Settings, width_key: str, heads_key: str) -> tuple[int, int]:
    width, heads = settings.count(width_key, limits.MAX_WIDTH), settings.count(heads_key, limits.MAX_HEADS)
    if width % heads or width // heads > limits.MAX_HEAD_SIZE:
        raise settings.invalid(heads_key, f"a divisor of the width, {width}, for heads of up to {limits.MAX_HEAD_SIZE}")
    return width, heads


def _colours(settings: Settings) -> dict[str, Any]:
    mean = [0.0] * 3 if settings.get("image_mean") == [0] * 3 else settings.numbers("image_mean", 3)
    return {"mean": mean, "std": settings.numbers("image_std", 3)}
