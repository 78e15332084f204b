"""SmolVLM and Idefics3: SigLIP over a picture's tiles and its overview, with a square of patches to a token."""

import math
from dataclasses import replace

import numpy as np
from PIL.Image import Image

from relume.backends.backend import Inputs
from relume.backends.ops import Ops, Rows
from relume.models.blocks.block import Scope
from relume.models.conventions import Taker
from relume.models.metadata import Metadata
from relume.models.towers import config as configs
from relume.models.towers.config import HALVES, LANCZOS, MAX_MERGE, MAX_SIDE, TowerConfig, read_tile_size
from relume.models.towers.tensors import HF, MMPROJ, take_projector, take_siglip
from relume.models.towers.tower import Size, Tiling, Tower, squares, whole_span
from relume.models.weights import Weights

_DEFAULTS = {"hidden_size": 1152, "num_hidden_layers": 12, "num_attention_heads": 16, "image_size": 224}
_DEFAULTS |= {"patch_size": 32}


class Idefics3(Tower):
    tag = placeholder = "<image>"
    marker = "<fake_token_around_image>"

    def tiling(self, size: Size, most_tokens: int | None) -> Tiling:
        tiling = self._tiling(size, longest := self.config.scaled_side)
        while most_tokens and tiling.tiles * self.fewest_tokens > most_tokens and tiling.tiles > 1:
            longest = (longest - 1) // self.config.tile_size * self.config.tile_size
            tiling = self._tiling(size, longest)
        return tiling

    def _tiling(self, size: Size, longest: int) -> Tiling:
        """The roundings are those of the original, since a pixel more can add a row of tiles."""
        tile, wide = self.config.tile_size, size[0] >= size[1]

        def shorter(longer: int, like: Size) -> int:
            return int(longer / (like[0] / like[1]) if wide else longer * (like[0] / like[1]))

        def oriented(longer: int, other: int) -> Size:
            return (longer, other) if wide else (other, longer)

        other = shorter(longest, size)
        scaled = oriented(longest, max(other + other % 2, 1))
        most = math.ceil(longest / tile)
        columns, rows = oriented(most, max(math.ceil(shorter(most * tile, scaled) / tile), 1))
        texts = [""]
        for row in range(rows if rows * columns > 1 else 0):
            for column in range(columns):
                texts[-1:] = [f"{texts[-1]}{self.marker}<row_{row + 1}_col_{column + 1}>", ""]
            texts[-1] += "\n\n" if row == rows - 1 else "\n"
        texts[-1:] = [f"{texts[-1]}{self.marker}<global-img>", self.marker]
        side = self._side // self.config.merge
        return Tiling((side, side), texts, [scaled, (columns * tile, rows * tile)])

    @classmethod
    def cut(cls, config: TowerConfig, image: Image, tiling: Tiling) -> list[Image]:
        (image,), side = super().cut(config, image, tiling), config.tile_size
        if tiling.tiles == 1:
            return [image]
        corners = [(left, top) for top in range(0, image.height, side) for left in range(0, image.width, side)]
        tiles = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return [*tiles, image.resize((side, side), config.resample)]

    def inputs(self, tile: Image) -> Inputs:
        count, merged = self._side**2, squares(self._side, self._side, self.config.merge)
        return self._patches(tile), np.arange(count, dtype=np.int32), *whole_span(count), merged

    def forward(self, ops: Ops, *inputs: Rows) -> Rows:
        patches, places, first, last, merged = inputs
        scope = Scope(ops, self._weights)
        x = self._siglip(scope, patches, places, (first, last))
        return scope.linear(ops.take_rows(x, merged), "projector.0")


def from_hf(settings: Metadata, images: Metadata, weights: Weights) -> TowerConfig:
    vision = settings.section("vision_config").with_defaults({**_DEFAULTS, "hidden_act": "gelu_pytorch_tanh"})
    images = images.with_defaults({**HALVES, "resample": LANCZOS})
    config, take = configs.from_hf("idefics3", vision, images, weights, HF)
    merge = settings.count("scale_factor", MAX_MERGE, 2)
    tile = read_tile_size(vision, config, merge)
    images.refuse("do_image_splitting", unless=True)
    if (tiles := images.section("max_image_size")).count("longest_edge", MAX_SIDE, tile) != tile:
        raise tiles.invalid("longest_edge", f"the tower's image_size, {tile}")
    longest = images.section("size").count("longest_edge", MAX_SIDE, 4 * tile)
    config = replace(config, tile_size=tile, merge=merge, scaled_side=longest)
    return _take(config, take, "connector.modality_projection.proj")


def from_gguf(clip: Metadata, weights: Weights) -> TowerConfig:
    config, take = configs.from_gguf("idefics3", clip, weights, MMPROJ, LANCZOS)
    keys = clip.under("vision.")
    merge = keys.count("projector.scale_factor", MAX_MERGE)
    tile = read_tile_size(keys, config, merge)
    longest = keys.count("preproc_image_size", MAX_SIDE, 4 * tile)
    return _take(replace(config, tile_size=tile, merge=merge, scaled_side=longest), take, "mm.model.fc")


def _take(config: TowerConfig, take: Taker, projector: str) -> TowerConfig:
    take_siglip(config, take)
    return replace(config, output_width=take_projector(take, config.width * config.merge**2, projector))
