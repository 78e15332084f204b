"""LLaVA 1.5: CLIP over the square in the middle of the picture, with a token for each patch."""

from dataclasses import replace

import numpy as np
from PIL.Image import Image

from relume.backends.backend import Inputs
from relume.backends.ops import Ops, Rows
from relume.models.blocks.block import Scope
from relume.models.conventions import Taker
from relume.models.metadata import Metadata
from relume.models.stack import Stack
from relume.models.towers import config as configs
from relume.models.towers.config import BICUBIC, CLIP_COLOURS, MAX_SIDE, TowerConfig, read_tile_size
from relume.models.towers.tensors import HF, MMPROJ, take_patches, take_positions, take_projector
from relume.models.towers.tower import Size, Tiling, Tower, whole_span
from relume.models.weights import Weights

_DEFAULTS = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "image_size": 224}
_DEFAULTS |= {"patch_size": 32}


class Llava(Tower):
    tag = placeholder = "<image>"
    after_tag = "\n"

    def tiling(self, size: Size, most_tokens: int | None) -> Tiling:
        width, height = (int(self.config.scaled_side * side / min(size)) for side in size)
        return Tiling((self._side, self._side), ["", ""], [(width, height)])

    @classmethod
    def cut(cls, config: TowerConfig, image: Image, tiling: Tiling) -> list[Image]:
        (width, height), side = tiling.scalings[0], config.tile_size
        left, top = (width - side) // 2, (height - side) // 2
        if max(width, height) <= MAX_SIDE:
            return [image.resize((width, height), config.resample).crop((left, top, left + side, top + side))]
        # A thin strip would grow to gigabytes if it were scaled whole.
        across, down = image.width / width, image.height / height
        box = (
            left * across,
            top * down,
            min((left + side) * across, image.width),
            min((top + side) * down, image.height),
        )
        return [image.resize((side, side), config.resample, box)]

    def inputs(self, tile: Image) -> Inputs:
        patches = np.pad(self._patches(tile), [(1, 0), (0, 0)])  # room for the class token
        places = np.arange(len(patches), dtype=np.int32)
        return patches, places, *whole_span(len(places)), places[:1], places[1:]

    def forward(self, ops: Ops, *inputs: Rows) -> Rows:
        patches, places, first, last, class_row, patch_rows = inputs
        scope = Scope(ops, self._weights)
        class_token = ops.embed(scope.weight("class"), class_row)
        x = ops.put_rows(scope.linear(patches, "patches"), class_row, class_token)
        x = self.config.norm.forward(scope, ops.add(x, ops.embed(scope.weight("positions"), places)), "input_norm")
        x = self.config.stack.encode(scope, x, places, {0: (first, last)})
        return self._project_twice(scope, ops.take_rows(x, patch_rows))


def from_hf(settings: Metadata, images: Metadata, weights: Weights) -> TowerConfig:
    vision = settings.section("vision_config")
    vision.refuse("model_type", unless="clip_vision_model")
    settings.refuse("vision_feature_select_strategy", unless="default")
    settings.refuse("projector_hidden_act", unless="gelu")
    images.refuse("do_center_crop", unless=True)
    images.refuse("do_pad", unless=False)
    vision = vision.with_defaults({**_DEFAULTS, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5})
    images = images.with_defaults({**CLIP_COLOURS, "resample": BICUBIC})
    config, take = configs.from_hf("llava", vision, images, weights, HF)
    tile = read_tile_size(vision, config)
    shortest = images.section("size").count("shortest_edge", MAX_SIDE, tile, least=tile)
    # The features are those of an inner layer, so what follows it is left out.
    layers = len(config.stack.layers)
    used = settings.count("vision_feature_layer", layers, -2, least=-layers) % (layers + 1)
    weights.discard_under(HF.spell("output_norm"), *(HF.layer.format(index) for index in range(used, layers)))
    config = replace(config, tile_size=tile, scaled_side=shortest, stack=Stack(config.stack.layers[:used]))
    return _take(config, take, "multi_modal_projector.linear_1", "multi_modal_projector.linear_2")


def from_gguf(clip: Metadata, weights: Weights) -> TowerConfig:
    """The file holds only the layers that are used."""
    config, take = configs.from_gguf("llava", clip, weights, MMPROJ, BICUBIC)
    keys = clip.under("vision.")
    keys.refuse("image_grid_pinpoints", unless=[])
    keys.refuse("feature_layer", unless=[len(config.stack.layers)])
    tile = read_tile_size(keys, config)
    return _take(replace(config, tile_size=tile, scaled_side=tile), take, "mm.0", "mm.2")


def _take(config: TowerConfig, take: Taker, *projector: str) -> TowerConfig:
    take.keep_matrix("class", [take.weights.take_flattened(take.spell("class_embd"), 1, config.width)])
    take_patches(config, take, "patches", "patch_embd.weight")
    take_positions(config, take, extra=1)
    config.norm.take(take, "input_norm", "input_norm")
    config.stack.take(take)
    return replace(config, output_width=take_projector(take, config.width, *projector))
