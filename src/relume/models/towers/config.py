"""A vision tower as data, and the settings that all families read alike."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from relume.backends.ops import Activation
from relume.models import metadata as limits
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.norm import Norm
from relume.models.blocks.rope import Rope
from relume.models.conventions import Convention, Taker
from relume.models.hf_config import ACTIVATIONS
from relume.models.layer import Layer
from relume.models.metadata import Metadata
from relume.models.stack import Stack
from relume.models.weights import Weights
from relume.types.errors import ModelError

MAX_SIDE = 8192  # of a tile or a scaled picture, in pixels
MAX_PATCH = 128
MAX_MERGE = 16

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's filters
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}


@dataclass(frozen=True, slots=True)
class TowerConfig:
    family: str
    width: int
    stack: Stack
    norm: Norm  # outside the stack
    patch_size: int
    mean: tuple[float, ...]  # of red, green and blue, from 0 to 1
    std: tuple[float, ...]
    resample: int
    output_width: int = 0  # the decoder's width
    tile_size: int = 0  # the side of the square that the tower takes, or that its learned positions cover
    merge: int = 1  # a token stands for a square of patches with this side
    scaled_side: int = 0  # what a picture's longer side (Idefics3) or shorter side (LLaVA) is scaled to
    # Qwen's:
    pixel_range: tuple[int, ...] = ()
    frames: int = 1  # how often a patch holds each of its channels
    window: int = 0  # the side, in patches, of the squares that windowed layers attend within
    taps: tuple[int, ...] = ()  # the layers whose results also go to the decoder: each is `output_width` more values
    # Gemma 4's:
    budget: int = 0  # the tokens that a picture is scaled to fill
    channels_last: bool = False  # whether a patch has its values pixel by pixel


def from_hf(
    family: str, vision: Metadata, images: Metadata, weights: Weights, convention: Convention
) -> tuple[TowerConfig, Taker]:
    """`vision` is config.json's `vision_config`, and `images` the image processor's settings."""
    require_usual_scaling(images)
    images.refuse("do_normalize", unless=True)
    take = Taker(weights, convention, vision.count("hidden_size", limits.MAX_WIDTH))
    layer = Layer(
        _attention(vision, "num_attention_heads", take.width),
        _dense(take.layer(0), vision.choice("hidden_act", ACTIVATIONS)),
        Norm(vision.number("layer_norm_eps", 1e-6), centred=True),
    )
    stack = Stack((layer,) * vision.count("num_hidden_layers", limits.MAX_LAYERS))
    patch_size, resample = vision.count("patch_size", MAX_PATCH), images.count("resample", 5, least=0)
    colours = read_colours(images)
    return TowerConfig(family, take.width, stack, layer.norm, patch_size, resample=resample, **colours), take


def from_gguf(
    family: str, clip: Metadata, weights: Weights, convention: Convention, resample: int
) -> tuple[TowerConfig, Taker]:
    """`clip` holds an mmproj's keys under "clip."."""
    keys = clip.under("vision.")
    take = Taker(weights, convention, keys.count("embedding_length", limits.MAX_WIDTH))
    if take.layer(0).height("ffn_down.weight") != take.width:  # older files have the two names the wrong way round
        take = Taker(weights, convention.with_names({"ffn_up": "ffn_down", "ffn_down": "ffn_up"}), take.width)
    other: Activation = "silu" if clip.flag("use_silu", False) else "quick_gelu"
    layer = Layer(
        _attention(keys, "attention.head_count", take.width),
        _dense(take.layer(0), "gelu_tanh" if clip.flag("use_gelu", False) else other),
        Norm(keys.number("attention.layer_norm_epsilon"), centred=True),
    )
    stack = Stack((layer,) * keys.count("block_count", limits.MAX_LAYERS))
    patch_size, colours = keys.count("patch_size", MAX_PATCH), read_colours(keys)
    return TowerConfig(family, take.width, stack, layer.norm, patch_size, resample=resample, **colours), take


def read_tile_size(settings: Metadata, config: TowerConfig, merge: int = 1) -> int:
    size = settings.count("image_size", MAX_SIDE, least=config.patch_size)
    if size // config.patch_size % merge:
        raise settings.invalid("image_size", f"a size whose patches merge in squares of {merge}")
    return size


def require_usual_scaling(images: Metadata) -> None:
    for key in ("do_resize", "do_rescale"):
        images.refuse(key, unless=True)
    if abs(images.number("rescale_factor", 1 / 255) * 255 - 1) > 1e-6:
        raise images.invalid("rescale_factor", "1/255")


def read_colours(settings: Metadata) -> dict[str, Any]:
    mean = [0.0] * 3 if settings.get("image_mean") == [0] * 3 else settings.numbers("image_mean", 3)
    return {"mean": tuple(mean), "std": tuple(settings.numbers("image_std", 3))}


def axial_rope(head_size: int, base: float) -> Rope:
    """Half of the pairs turn by a patch's first coordinate, and half by its second."""
    pairs, rest = divmod(head_size, 4)
    if rest:
        raise ModelError("The vision tower's head size is no multiple of 4; check its config or download it again.")
    frequencies = (base ** -(np.arange(pairs) / pairs)).astype(np.float32).tolist()
    return Rope(tuple(frequencies * 2), axes=(0,) * pairs + (1,) * pairs)


def _attention(settings: Metadata, heads_key: str, width: int) -> SelfAttention:
    heads = settings.count(heads_key, limits.MAX_HEADS)
    if width % heads or width // heads > limits.MAX_HEAD_SIZE:
        raise settings.invalid(heads_key, f"a divisor of the width, {width}, for heads of up to {limits.MAX_HEAD_SIZE}")
    return SelfAttention(heads, heads, width // heads, (width // heads) ** -0.5)


def _dense(layer: Taker, activation: Activation) -> Dense:
    """By its tensors, since not every file states its width rightly."""
    return Dense(layer.height("ffn_up.weight"), activation, gated=layer.has("ffn_gate.weight"))
