"""LLaVA 1.5: CLIP over the square in the middle of the picture, with a token for each patch."""

from dataclasses import replace

import numpy as np
from PIL.Image import Image

from relume.backends.backend import Inputs
from relume.backends.ops import Ops, Rows
from relume.models.plan import SourceRows
from relume.models.settings import Settings
from relume.models.vision import config as configs
from relume.models.vision.config import BICUBIC, CLIP_COLOURS, MAX_SIDE, TowerConfig, read_tile_size
from relume.models.vision.layout import HF, MMPROJ, Layout, Taker
from relume.models.vision.tower import Size, Tiling, Tower, whole_span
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
        class_token = ops.embed(self._weights["class"], class_row)
        x = ops.put_rows(self._linear(ops, patches, "patches"), class_row, class_token)
        x = self._norm(ops, ops.add(x, ops.embed(self._weights["positions"], places)), "input_norm")
        return self._project_twice(ops, ops.take_rows(self._transform(ops, x, (first, last)), patch_rows))


def from_hf(settings: Settings, images: Settings, weights: Weights) -> TowerConfig:
    vision = settings.section("vision_config")
    vision.refuse("model_type", unless="clip_vision_model")
    settings.refuse("vision_feature_select_strategy", unless="default")
    settings.refuse("projector_hidden_act", unless="gelu")
    images.refuse("do_center_crop", unless=True)
    images.refuse("do_pad", unless=False)
    vision = vision.with_defaults({**_DEFAULTS, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5})
    config = configs.from_hf("llava", vision, images.with_defaults({**CLIP_COLOURS, "resample": BICUBIC}))
    tile = read_tile_size(vision, config)
    shortest = images.section("size").count("shortest_edge", MAX_SIDE, tile, least=tile)
    # The features are those of an inner layer, so what follows it is left out.
    used = settings.count("vision_feature_layer", config.layers, -2, least=-config.layers) % (config.layers + 1)
    weights.discard_under(HF.output_norm, *(HF.layer.format(index) for index in range(used, config.layers)))
    config = replace(config, tile_size=tile, scaled_side=shortest, layers=used)
    names = (
        "embeddings.class_embedding",
        "pre_layrnorm",
        "multi_modal_projector.linear_1",
        "multi_modal_projector.linear_2",
    )
    return _take(config, weights, HF, *names)


def from_gguf(clip: Settings, weights: Weights) -> TowerConfig:
    """The file holds only the layers that are used."""
    config, keys = configs.from_gguf("llava", clip, BICUBIC), clip.under("vision.")
    keys.refuse("image_grid_pinpoints", unless=[])
    keys.refuse("feature_layer", unless=[config.layers])
    tile = read_tile_size(keys, config)
    config = replace(config, tile_size=tile, scaled_side=tile)
    return _take(config, weights, MMPROJ, "v.class_embd", "v.pre_ln", "mm.0", "mm.2")


def _take(
    config: TowerConfig, weights: Weights, layout: Layout, class_token: str, norm: str, first: str, second: str
) -> TowerConfig:
    take, token = Taker(config, weights, layout), weights.take(class_token, config.width, floats=True)
    weights.matrices["class"] = [SourceRows(token.type, 1, config.width, token.data)]
    take.tile_embedding(extra_positions=1)
    take.norm("input_norm", norm)
    take.layers()
    inner = take.linear("projector.0", [first], config.width)
    return replace(config, output_width=take.linear("projector.1", [second], inner))
