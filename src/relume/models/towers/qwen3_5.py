"""Qwen3.5 and Qwen4: Qwen2-VL's tower with a learned grid of positions, which is stretched over the picture."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from relume.backends.backend import Inputs
from relume.backends.ops import Rows
from relume.models.blocks.block import Scope
from relume.models.conventions import Taker
from relume.models.metadata import MAX_WIDTH, Metadata
from relume.models.towers import qwen2_vl
from relume.models.towers.config import HALVES, TowerConfig
from relume.models.towers.tensors import take_positions
from relume.models.weights import Weights

_DEFAULTS = {"hidden_size": 1152, "depth": 27, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh"}
_NAMES = {
    "position_embd": "pos_embed",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
    "output_norm": "merger.norm",
}
_HF = qwen2_vl.HF.with_names(_NAMES)
_OLLAMA = replace(_HF.with_names({"patch_embd": "patch_embed", "attn_output": "attn_out"}), layer="blk.{}.")
_PROJECTOR = "merger.linear_fc1", "merger.linear_fc2"
# For a GGUF: 64 tokens at least, as Qwen's processor has it. That allows 16,384 at most, and llama.cpp 4,096.
_PIXEL_RANGE = 64 * 32 * 32, 4096 * 32 * 32
_PUBLISHED_IMAGES = {**HALVES, "min_pixels": _PIXEL_RANGE[0], "max_pixels": 16384 * 32 * 32}


class Qwen35(qwen2_vl.Qwen2VL):
    def inputs(self, tile: Image) -> Inputs:
        """Adds the four learned positions around each patch, and their shares in its own."""
        rows, row_shares = _neighbours(tile.height // self.config.patch_size, self._side)
        columns, column_shares = _neighbours(tile.width // self.config.patch_size, self._side)
        corners = rows[:, None, :, None] * self._side + columns[None, :, None, :]
        shares = row_shares[:, None, :, None] * column_shares[None, :, None, :]
        grid = np.arange(self._side**2, dtype=np.int32)
        return *super().inputs(tile), grid, corners.reshape(-1, 4), shares.reshape(-1, 4)

    def _embed(self, scope: Scope, patches: Rows, *others: Rows) -> Rows:
        ops, (grid, corners, shares) = scope.ops, others
        positions = ops.mix(ops.take_rows(ops.embed(scope.weight("positions"), grid), corners), shares)
        return ops.add(super()._embed(scope, patches), positions)


def _neighbours(count: int, side: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """For `count` points spread from the first of `side` places to the last: the two around each, and their shares."""
    points = np.linspace(0, side - 1, count)
    before = np.floor(points)
    places = np.stack([before, np.minimum(before + 1, side - 1)], axis=1)
    return places.astype(np.int32), np.stack([1 - (points - before), points - before], axis=1).astype(np.float32)


def from_hf(settings: Metadata, images: Metadata, weights: Weights) -> TowerConfig:
    settings.section("vision_config").refuse("deepstack_visual_indexes", unless=[])  # only Qwen3-VL's decoder uses them
    return read_hf(settings, images, weights)


def read_hf(settings: Metadata, images: Metadata, weights: Weights) -> TowerConfig:
    vision = settings.section("vision_config").with_defaults(_DEFAULTS)
    if "image_mean" not in images and "size" not in images:  # a fine-tune may have been saved without its processor
        images = images.with_defaults(_PUBLISHED_IMAGES)
    return _take(*qwen2_vl.read_hf("qwen3_5", vision, images, weights, _HF), *_PROJECTOR)


def from_gguf(clip: Metadata, weights: Weights) -> TowerConfig:
    return _take(*qwen2_vl.read_gguf("qwen3_5", clip, weights, _PIXEL_RANGE), "mm.0", "mm.2")


def from_ollama(keys: Metadata, weights: Weights) -> TowerConfig:
    """Ollama's files hold the tower beside the decoder, much as transformers has it. `keys` are those of the tower."""
    keys.refuse("rope.freq_base", unless=qwen2_vl.ROPE_BASE)
    spellings = {"depth": "block_count", "hidden_size": "embedding_length", "num_heads": "attention.head_count"}
    spellings["layer_norm_eps"] = "attention.layer_norm_epsilon"
    vision = keys.with_defaults(_DEFAULTS | {name: keys.get(key) for name, key in spellings.items() if key in keys})
    images = keys.with_defaults({**HALVES, "min_pixels": _PIXEL_RANGE[0], "max_pixels": _PIXEL_RANGE[1]})
    weights.rename("v.", "")
    weights.unfold("patch_embed.weight", 3)  # GGUF has no fifth dimension
    return _take(*qwen2_vl.read_hf("qwen3_5", vision, images, weights, _OLLAMA), *_PROJECTOR)


def _take(config: TowerConfig, take: Taker, *projector: str) -> TowerConfig:
    side = math.isqrt(take.weights.height(take.spell("position_embd.weight"), MAX_WIDTH))
    config = replace(config, tile_size=side * config.patch_size)
    take_positions(config, take)
    return qwen2_vl.take_rest(config, take, *projector)
