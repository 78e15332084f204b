"""Qwen2-VL: the whole picture as one tile of its own shape. Qwen2.5-VL: most layers attend within windows."""

import math
from dataclasses import replace

import numpy as np
from PIL.Image import Image

from relume.backends.backend import Inputs
from relume.backends.ops import Ops, Rows
from relume.models.settings import MAX_LAYERS, Settings
from relume.models.vision import config as configs
from relume.models.vision.config import BICUBIC, CLIP_COLOURS, MAX_MERGE, MAX_SIDE, TowerConfig
from relume.models.vision.layout import MMPROJ, Layout, Taker
from relume.models.vision.tower import Size, Tiling, Tower, squares, whole_span
from relume.models.weights import Weights
from relume.types.errors import ModelError

_HF = Layout(
    patches="patch_embed.proj",
    positions="",
    output_norm="merger.ln_q",
    layer="blocks.{}.",
    norms=("norm1", "norm2"),
    qkv=("attn.qkv",),
    attention_output="attn.proj",
    up="mlp.fc1",
    down="mlp.fc2",
)
_GATED_HF = replace(_HF, gate="mlp.gate_proj", up="mlp.up_proj", down="mlp.down_proj")
_PIXEL_RANGE = 56 * 56, 28 * 28 * 1280  # transformers' defaults; an mmproj seldom has its own
_ROPE_BASE = 10000


class Qwen2VL(Tower):
    tag = "<|vision_start|><|image_pad|><|vision_end|>"
    placeholder = "<|image_pad|>"
    marker = "<|vision_start|>"
    grid_positions = True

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
        patches, places, first, last, window_first, window_last, merged = inputs
        x = self._linear(ops, patches, "patches")
        if "second.patches" in self._weights:  # an mmproj has a kernel for each of two frames
            x = ops.add(x, self._linear(ops, patches, "second.patches"))
        rope = ops.rope_table(places, self._weights["frequencies"], self._weights["axes"])
        x = self._transform(ops, x, (first, last), (window_first, window_last), rope)
        return self._project_twice(ops, ops.take_rows(self._norm(ops, x, "output_norm"), merged))


def from_hf(settings: Settings, images: Settings, weights: Weights) -> TowerConfig:
    windowed, vision = settings.get("model_type") == "qwen2_5_vl", settings.section("vision_config")
    vision.section("rope_parameters").refuse("rope_theta", unless=_ROPE_BASE)
    vision = vision.with_defaults({"patch_size": 14, "hidden_act": "silu" if windowed else "quick_gelu"})
    vision = vision.with_defaults({"fullatt_block_indexes": [7, 15, 23, 31]}).with_values(
        hidden_size=vision.get("hidden_size") if windowed else vision.get("embed_dim", 1280),
        num_attention_heads=vision.get("num_heads", 16),
        num_hidden_layers=vision.get("depth", 32),
    )
    config = configs.from_hf("qwen2_vl", vision, images.with_defaults({**CLIP_COLOURS, "resample": BICUBIC}))
    size = images.section("size")
    pixel_range = [
        images.count(key, MAX_SIDE**2, size.get(newer, size.get(key, default)))
        for key, newer, default in zip(
            ("min_pixels", "max_pixels"), ("shortest_edge", "longest_edge"), _PIXEL_RANGE, strict=True
        )
    ]
    merge, frames = (vision.count(key, MAX_MERGE, 2) for key in ("spatial_merge_size", "temporal_patch_size"))
    config = replace(config, merge=merge, frames=frames, pixel_range=pixel_range)
    if windowed:
        config = _with_windows(config, vision, vision.counts("fullatt_block_indexes", MAX_LAYERS))
    take = Taker(config, weights, _GATED_HF if windowed else _HF)
    take.patches("patches", _HF.patches + ".weight", frames)
    return _take_rest(take, "merger.mlp.")


def from_gguf(clip: Settings, weights: Weights) -> TowerConfig:
    config, keys = configs.from_gguf("qwen2_vl", clip, BICUBIC), clip.under("vision.")
    limits = zip(("image_min_pixels", "image_max_pixels"), _PIXEL_RANGE, strict=True)
    pixel_range = [keys.count(key, MAX_SIDE**2, default) for key, default in limits]
    config = replace(config, merge=keys.count("spatial_merge_size", MAX_MERGE, 2), pixel_range=pixel_range)
    if clip.get("projector_type") == "qwen2.5vl_merger":
        period = keys.count("n_wa_pattern", MAX_LAYERS)
        config = _with_windows(config, keys, list(range(period - 1, config.layers, period)))
    weights.discard_under(MMPROJ.positions)  # older converters wrote a dummy, since llama.cpp demanded the tensor
    take = Taker(config, weights, MMPROJ)
    take.patches("patches", MMPROJ.patches + ".weight")
    take.patches("second.patches", MMPROJ.patches + ".weight.1")
    return _take_rest(take, "mm.")


def _with_windows(config: TowerConfig, settings: Settings, full_layers: list[int]) -> TowerConfig:
    unit = config.patch_size * config.merge
    window = settings.count("window_size", MAX_SIDE, 112, least=unit) // unit * config.merge
    return replace(config, norm="rms", window=window, full_layers=full_layers)


def _take_rest(take: Taker, merger: str) -> TowerConfig:
    config = take.config
    take.layers()
    take.norm("output_norm", take.layout.output_norm)
    pairs, rest = divmod(config.width // config.heads, 4)  # for rows, and as many for columns
    if rest:
        raise ModelError("The vision tower's head size is no multiple of 4; check its config or download it again.")
    take.weights.vectors["frequencies"] = np.tile(_ROPE_BASE ** -(np.arange(pairs) / pairs), 2).astype(np.float32)
    take.weights.vectors["axes"] = np.array([0, 1], np.float32).repeat(pairs)
    inner = take.linear("projector.0", [merger + "0"], config.width * config.merge**2)
    return replace(config, output_width=take.linear("projector.1", [merger + "2"], inner))
