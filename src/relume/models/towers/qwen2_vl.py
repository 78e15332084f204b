"""Qwen2-VL: the whole picture as one tile of its own shape. Qwen2.5-VL: most layers attend within windows."""

import math
from collections.abc import Container, Mapping
from dataclasses import replace

import numpy as np
from PIL.Image import Image

from relume.backends.backend import Inputs
from relume.backends.ops import Ops, Rows
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.block import Scope, Span
from relume.models.blocks.norm import Norm
from relume.models.conventions import Convention, Taker
from relume.models.layer import Layer
from relume.models.metadata import MAX_LAYERS, Metadata
from relume.models.stack import Stack
from relume.models.towers import config as configs
from relume.models.towers.config import BICUBIC, CLIP_COLOURS, MAX_MERGE, MAX_SIDE, TowerConfig, axial_rope
from relume.models.towers.tensors import MMPROJ, take_patches, take_projector
from relume.models.towers.tower import Size, Tiling, Tower, squares, whole_span
from relume.models.weights import Weights

HF = Convention(
    "blocks.{}.",
    {
        "patch_embd": "patch_embed.proj",
        "attn_norm": "norm1",
        "attn_qkv": "attn.qkv",
        "attn_output": "attn.proj",
        "ffn_norm": "norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
        "output_norm": "merger.ln_q",
    },
    optional_biases=True,
)
_GATED_HF = HF.with_names({"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"})
_PIXEL_RANGE = 56 * 56, 28 * 28 * 1280  # transformers' defaults; an mmproj seldom has its own
ROPE_BASE = 10000


class Qwen2VL(Tower):
    tag = "<|vision_start|><|image_pad|><|vision_end|>"
    placeholder = "<|image_pad|>"
    marker = "<|vision_start|>"
    grid_positions = True

    @property
    def fewest_tokens(self) -> int:
        return 1

    def tiling(self, size: Size, most_tokens: int | None) -> Tiling:
        unit, area = self.config.patch_size * self.config.merge, size[0] * size[1]
        least, most = self.config.pixel_range
        most = min(most, most_tokens * unit**2) if most_tokens else most
        columns, rows = (round(side / unit) for side in size)
        if columns * rows * unit**2 < least:
            columns, rows = (math.ceil(side * math.sqrt(least / area) / unit) for side in size)
        if columns * rows * unit**2 > most:
            columns, rows = (max(1, math.floor(side / math.sqrt(area / most) / unit)) for side in size)
            # A strip that is one token wide can only get shorter.
            columns, rows = (min(count, max(1, most // unit**2)) for count in (columns, rows))
        return Tiling((columns, rows), ["<|vision_start|>", "<|vision_end|>"], [(columns * unit, rows * unit)])

    def inputs(self, tile: Image) -> Inputs:
        """The patches go in window by window, so that each window is a run of rows."""
        rows, columns = tile.height // self.config.patch_size, tile.width // self.config.patch_size
        places = np.indices((rows, columns), np.int32).reshape(2, -1).T
        windows = places // (self.config.window or max(rows, columns)) @ [columns, 1]
        order = windows.argsort(kind="stable")
        first, end = (np.searchsorted(windows[order], windows[order], side) for side in ("left", "right"))
        merged = order.argsort()[squares(rows, columns, self.config.merge)]
        indices = (each.astype(np.int32) for each in (first, end - 1, merged))
        return self._patches(tile)[order], places[order], *whole_span(len(order)), *indices

    def forward(self, ops: Ops, *inputs: Rows) -> Rows:
        patches, places, first, last, window_first, window_last, merged, *others = inputs
        scope, spans = Scope(ops, self._weights), {self.config.window: (window_first, window_last), 0: (first, last)}
        return self._encode(scope, self._embed(scope, patches, *others), places, spans, merged)

    def _encode(self, scope: Scope, x: Rows, places: Rows, spans: Mapping[int, Span], merged: Rows) -> Rows:
        return self._merge(scope, self.config.stack.encode(scope, x, places, spans), merged)

    def _merge(self, scope: Scope, x: Rows, merged: Rows) -> Rows:
        x = self.config.norm.forward(scope, x, "output_norm")
        return self._project_twice(scope, scope.ops.take_rows(x, merged))

    def _embed(self, scope: Scope, patches: Rows, *others: Rows) -> Rows:
        """`others` are the inputs that a later generation adds."""
        x = scope.linear(patches, "patches")
        if "second.patches" in self._weights:  # an mmproj has a kernel for each of two frames
            x = scope.ops.add(x, scope.linear(patches, "second.patches"))
        return x


def from_hf(settings: Metadata, images: Metadata, weights: Weights) -> TowerConfig:
    windowed, vision = settings.get("model_type") == "qwen2_5_vl", settings.section("vision_config")
    vision = vision.with_defaults({"patch_size": 14, "hidden_act": "silu" if windowed else "quick_gelu"})
    vision = vision.with_defaults({"depth": 32, "fullatt_block_indexes": [7, 15, 23, 31]})
    if not windowed:
        vision = vision.with_values(hidden_size=vision.get("embed_dim", 1280))
    config, take = read_hf("qwen2_vl", vision, images, weights, _GATED_HF if windowed else HF)
    if windowed:
        config = _with_windows(config, vision, vision.counts("fullatt_block_indexes", MAX_LAYERS))
    return take_rest(config, take, "merger.mlp.0", "merger.mlp.2")


def from_gguf(clip: Metadata, weights: Weights) -> TowerConfig:
    config, take = read_gguf("qwen2_vl", clip, weights, _PIXEL_RANGE)
    if clip.get("projector_type") == "qwen2.5vl_merger":
        keys = clip.under("vision.")
        period = keys.count("n_wa_pattern", MAX_LAYERS)
        config = _with_windows(config, keys, range(period - 1, len(config.stack.layers), period))
    weights.discard_under(take.spell("position_embd"))  # older converters wrote a dummy, since llama.cpp demanded one
    return take_rest(config, take, "mm.0", "mm.2")


def read_hf(
    family: str, vision: Metadata, images: Metadata, weights: Weights, convention: Convention
) -> tuple[TowerConfig, Taker]:
    """What all of Qwen's towers share, with the patches' kernel taken."""
    vision.section("rope_parameters").refuse("rope_theta", unless=ROPE_BASE)
    vision = vision.with_values(num_attention_heads=vision.get("num_heads", 16), num_hidden_layers=vision.get("depth"))
    images = images.with_defaults({**CLIP_COLOURS, "resample": BICUBIC})
    config, take = configs.from_hf(family, vision, images, weights, convention)
    size = images.section("size")
    pixel_range = tuple(
        images.count(key, MAX_SIDE**2, size.get(newer, size.get(key, default)))
        for key, newer, default in zip(
            ("min_pixels", "max_pixels"), ("shortest_edge", "longest_edge"), _PIXEL_RANGE, strict=True
        )
    )
    merge, frames = (vision.count(key, MAX_MERGE, 2) for key in ("spatial_merge_size", "temporal_patch_size"))
    take_patches(config, take, "patches", "patch_embd.weight", frames)
    return _with_rope(replace(config, merge=merge, frames=frames, pixel_range=pixel_range)), take


def read_gguf(family: str, clip: Metadata, weights: Weights, usual_range: tuple[int, int]) -> tuple[TowerConfig, Taker]:
    """As `read_hf`. `usual_range` is the least and the most pixels, for a file that states none."""
    config, take = configs.from_gguf(family, clip, weights, MMPROJ, BICUBIC)
    keys = clip.under("vision.")
    limits = zip(("image_min_pixels", "image_max_pixels"), usual_range, strict=True)
    pixel_range = tuple(keys.count(key, MAX_SIDE**2, default) for key, default in limits)
    take_patches(config, take, "patches", "patch_embd.weight")
    take_patches(config, take, "second.patches", "patch_embd.weight.1")
    merge = keys.count("spatial_merge_size", MAX_MERGE, 2)
    return _with_rope(replace(config, merge=merge, pixel_range=pixel_range)), take


def take_rest(config: TowerConfig, take: Taker, *projector: str) -> TowerConfig:
    config.stack.take(take)
    config.norm.take(take, "output_norm", "output_norm")
    return replace(config, output_width=take_projector(take, config.width * config.merge**2, *projector))


def _with_rope(config: TowerConfig) -> TowerConfig:
    attention = _attention(config)
    rope = axial_rope(attention.head_size, ROPE_BASE)
    return replace(config, stack=config.stack.with_layers(mixer=replace(attention, rope=rope)))


def _with_windows(config: TowerConfig, settings: Metadata, full_layers: Container[int]) -> TowerConfig:
    """Qwen2.5-VL also has RMS norms."""
    unit, norm, full = config.patch_size * config.merge, Norm(config.norm.epsilon), _attention(config)
    window = settings.count("window_size", MAX_SIDE, 112, least=unit) // unit * config.merge
    layers = tuple(
        Layer(full if index in full_layers else replace(full, window=window), layer.feed_forward, norm)
        for index, layer in enumerate(config.stack.layers)
    )
    return replace(config, stack=Stack(layers), norm=norm, window=window)


def _attention(config: TowerConfig) -> SelfAttention:
    attention = config.stack.layers[0].mixer
    assert isinstance(attention, SelfAttention)
    return attention
