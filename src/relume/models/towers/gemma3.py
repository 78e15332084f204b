"""Gemma 3: SigLIP over the picture squeezed into one tile, with the mean of a square of patches as a token."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np
from PIL.Image import Image

from relume.backends.backend import Inputs
from relume.backends.ops import Ops, Rows
from relume.models.blocks.block import Scope
from relume.models.blocks.norm import Norm
from relume.models.conventions import Taker
from relume.models.metadata import MAX_WIDTH, Metadata
from relume.models.towers import config as configs
from relume.models.towers.config import BILINEAR, HALVES, MAX_MERGE, TowerConfig, read_tile_size
from relume.models.towers.tensors import HF, MMPROJ, take_siglip
from relume.models.towers.tower import Size, Tiling, Tower, squares, whole_span
from relume.models.weights import Weights

_DEFAULTS = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "image_size": 224}
_DEFAULTS |= {"patch_size": 16}


class Gemma3(Tower):
    tag = marker = "<start_of_image>"
    placeholder = "<image_soft_token>"
    mutual = True

    def tiling(self, size: Size, most_tokens: int | None) -> Tiling:
        side, tile = self._side // self.config.merge, self.config.tile_size
        return Tiling((side, side), ["\n\n<start_of_image>", "<end_of_image>\n\n"], [(tile, tile)])

    def inputs(self, tile: Image) -> Inputs:
        count, merged = self._side**2, squares(self._side, self._side, self.config.merge)
        return self._patches(tile), np.arange(count, dtype=np.int32), *whole_span(count), merged

    def forward(self, ops: Ops, *inputs: Rows) -> Rows:
        patches, places, first, last, merged = inputs
        scope, count = Scope(ops, self._weights), self.config.merge**2
        x = self._siglip(scope, patches, places, (first, last))
        members = ops.split(ops.take_rows(x, merged), [self.config.width] * count)
        mean = ops.scale(reduce(ops.add, members), 1 / count)
        return scope.linear(Norm(self.config.norm.epsilon).forward(scope, mean, "projector_norm"), "projector")


def from_hf(settings: Metadata, images: Metadata, weights: Weights) -> TowerConfig:
    vision = settings.section("vision_config").with_defaults({**_DEFAULTS, "hidden_act": "gelu_pytorch_tanh"})
    images = images.with_defaults({**HALVES, "resample": BILINEAR})
    config, take = configs.from_hf("gemma3", vision, images, weights, HF)
    images.refuse("do_pan_and_scan", unless=False)
    tile = read_tile_size(vision, config)
    tokens, side = settings.count("mm_tokens_per_image", MAX_WIDTH, 256), tile // config.patch_size
    merge = side // math.isqrt(tokens)
    if tokens * merge**2 != side**2:
        raise settings.invalid("mm_tokens_per_image", f"a square whose side divides {side}")
    weights.discard_under("head.")  # SigLIP's pooling, which Gemma does not use
    names = "multi_modal_projector.mm_soft_emb_norm.weight", "multi_modal_projector.mm_input_projection_weight"
    if weights.exported:  # the matrix has lost its name
        names = names[0], "multi_modal_projector.weight"
    config = _take(replace(config, tile_size=tile, merge=merge), take, *names)
    weights.vectors["projector_norm"] += not weights.exported  # exports and GGUF files have the one added
    return config


def from_gguf(clip: Metadata, weights: Weights) -> TowerConfig:
    config, take = configs.from_gguf("gemma3", clip, weights, MMPROJ, BILINEAR)
    keys = clip.under("vision.")
    merge = keys.count("projector.scale_factor", MAX_MERGE, 4)
    config = replace(config, tile_size=read_tile_size(keys, config, merge), merge=merge)
    return _take(config, take, "mm.soft_emb_norm.weight", "mm.input_projection.weight")


def _take(config: TowerConfig, take: Taker, norm: str, projector: str) -> TowerConfig:
    take_siglip(config, take)
    weights = take.weights
    weights.vectors["projector_norm"] = weights.take_values(norm, config.width)
    take_matrix, axis = (weights.take_rows, 0) if weights.exported else (weights.take_transposed, -1)
    output_width = weights.height(projector, MAX_WIDTH, axis)
    weights.matrices["projector"] = [take_matrix(projector, output_width, config.width)]
    return replace(config, output_width=output_width)
