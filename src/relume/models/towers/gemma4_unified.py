"""Gemma 4's 12B has no tower's layers: a token is a projection of one large patch, with its column and row added."""

from PIL.Image import Image

from relume.backends.backend import Inputs
from relume.backends.ops import Ops, Rows
from relume.models.blocks.block import Scope
from relume.models.blocks.norm import Norm
from relume.models.conventions import Convention, Taker
from relume.models.metadata import MAX_WIDTH, Metadata
from relume.models.stack import Stack
from relume.models.towers.config import MAX_MERGE, MAX_PATCH, TowerConfig
from relume.models.towers.gemma4_pictures import Gemma4Pictures, read_processor, take_ends, usual_processor
from relume.models.towers.tensors import MMPROJ
from relume.models.weights import Weights

_LAYER_NORM = Norm(1e-5, centred=True)  # no key has its epsilon
_HF = Convention(
    "",
    {
        "pixel_norm": "embed_vision.patch_ln1",
        "patch_embd": "embed_vision.patch_dense",
        "patch_norm": "embed_vision.patch_ln2",
        "position_embd.weight": "embed_vision.pos_embedding",
        "placed_norm": "embed_vision.pos_norm",
        "projector": "embed_vision.embedding_projection",
    },
    biases=frozenset({"patches"}),
)
_NORMS = {"pixel_norm": "v.patch_norm.1", "patch_norm": "v.patch_norm.2", "placed_norm": "v.patch_norm.3"}
_MMPROJ = Convention("", {**MMPROJ.names, **_NORMS, "projector": "mm.input_projection"}, biases=_HF.biases)


class Gemma4Unified(Gemma4Pictures):
    def inputs(self, tile: Image) -> Inputs:
        return self._patches(tile), *self._grid(tile)

    def forward(self, ops: Ops, *inputs: Rows) -> Rows:
        (patches, columns, rows), scope = inputs, Scope(ops, self._weights)
        x = scope.linear(_LAYER_NORM.forward(scope, patches, "pixel_norm"), "patches")
        x = self._add_positions(scope, _LAYER_NORM.forward(scope, x, "patch_norm"), columns, rows)
        return self._project(scope, _LAYER_NORM.forward(scope, x, "placed_norm"))


def from_hf(settings: Metadata, images: Metadata, weights: Weights) -> TowerConfig:
    vision = settings.section("vision_config")
    small_patch, merge = vision.count("patch_size", MAX_PATCH, 16), vision.count("pooling_kernel_size", MAX_MERGE, 3)
    weights.rename("vision_embedder.", "embed_vision.")  # as published
    weights.rename("embed_vision.multimodal_embedder.", "embed_vision.")  # as transformers holds it
    take = Taker(weights, _HF, vision.count("mm_embed_dim", MAX_WIDTH, 3840))
    norm = Norm(vision.number("rms_norm_eps", 1e-6), weighted=False)
    processor = read_processor(images, small_patch, merge)
    config = TowerConfig("gemma4_unified", take.width, Stack(()), norm, small_patch * merge, **processor)
    return take_ends(_take_patches(config, take), take, axis_last=True)


def from_gguf(clip: Metadata, weights: Weights) -> TowerConfig:
    keys = clip.under("vision.")
    patch_size = keys.count("patch_size", MAX_PATCH) * keys.count("projector.scale_factor", MAX_MERGE, 3)
    take = Taker(weights, _MMPROJ, keys.count("embedding_length", MAX_WIDTH))
    norm = Norm(keys.number("attention.layer_norm_epsilon"), weighted=False)
    config = TowerConfig("gemma4_unified", take.width, Stack(()), norm, patch_size, **usual_processor(keys))
    return take_ends(_take_patches(config, take), take)


def _take_patches(config: TowerConfig, take: Taker) -> TowerConfig:
    values = 3 * config.patch_size**2
    _LAYER_NORM.take(take, "pixel_norm", "pixel_norm", values)
    take.linear("patches", {"patch_embd": take.width}, values)
    for name in ("patch_norm", "placed_norm"):
        _LAYER_NORM.take(take, name, name)
    return config
