"""Qwen3-VL: Qwen3.5's tower with DeepStack. Some inner layers have projectors too, for the decoder's first layers."""

from collections.abc import Mapping
from dataclasses import replace

from relume.backends.ops import Rows
from relume.models.blocks.block import Context, Scope, Span
from relume.models.conventions import Convention, Taker
from relume.models.metadata import MAX_LAYERS, Metadata
from relume.models.towers import qwen3_5
from relume.models.towers.config import TowerConfig
from relume.models.towers.tensors import take_projector
from relume.models.weights import Weights
from relume.types.errors import ModelError

_TAPS = "deepstack_visual_indexes"
_HF = Convention("deepstack_merger_list.{}.", {"fc1": "linear_fc1", "fc2": "linear_fc2"}, optional_biases=True)
_OLLAMA = replace(_HF, layer="deepstack_merger.{}.")
_MMPROJ = Convention("v.deepstack.{}.", {}, optional_biases=True)


class Qwen3VL(qwen3_5.Qwen35):
    def _encode(self, scope: Scope, x: Rows, places: Rows, spans: Mapping[int, Span], merged: Rows) -> Rows:
        """A token's embedding, and then what each tapped layer adds to it, side by side."""
        config, ops, additions = self.config, scope.ops, []
        context = Context(config.stack.rope_tables(scope, places), spans=spans)
        for index, layer in enumerate(config.stack.layers):
            x = layer.forward(scope.under(f"layers.{index}."), x, context)
            if index in config.taps:  # unlike the last projector, these norm a square of patches as a whole
                tap = scope.under(f"taps.{index}.")
                additions.append(self._project_twice(tap, config.norm.forward(tap, ops.take_rows(x, merged), "norm")))
        return ops.join([self._merge(scope, x, merged), *additions])


def from_hf(settings: Metadata, images: Metadata, weights: Weights) -> TowerConfig:
    config = qwen3_5.read_hf(settings, images, weights)
    vision = settings.section("vision_config").with_defaults({_TAPS: [8, 16, 24]})
    return _with_taps(config, weights, _HF, _read_taps(vision, config))


def from_gguf(clip: Metadata, weights: Weights) -> TowerConfig:
    """Qwen3.5's files name the same projector, and tap no layer."""
    config, key = qwen3_5.from_gguf(clip, weights), "vision.is_deepstack_layers"
    tapped = clip.flags(key, len(config.stack.layers)) if clip.get(key) else []
    return _with_taps(config, weights, _MMPROJ, {layer: layer for layer, is_tapped in enumerate(tapped) if is_tapped})


def from_ollama(own: Metadata, weights: Weights) -> TowerConfig:
    """Also Qwen3.5's. `own` has the keys under the architecture's name."""
    keys = own.under("vision.")
    config = qwen3_5.from_ollama(keys, weights)
    return _with_taps(config, weights, _OLLAMA, _read_taps(keys, config) if _TAPS in keys else {})


def _read_taps(vision: Metadata, config: TowerConfig) -> dict[int, int]:
    layers = vision.counts(_TAPS, MAX_LAYERS)
    if len(set(layers)) < len(layers) or any(layer >= len(config.stack.layers) for layer in layers):
        raise vision.invalid(_TAPS, f"different layers among the tower's {len(config.stack.layers)}")
    return {layer: number for number, layer in enumerate(layers)}


def _with_taps(config: TowerConfig, weights: Weights, convention: Convention, taps: dict[int, int]) -> TowerConfig:
    """`taps` gives each tapped layer the number that its projector has in the file."""
    for layer, number in taps.items():
        take = Taker(weights, convention, config.width * config.merge**2, f"taps.{layer}.")
        take = replace(take, source=convention.layer.format(number))
        config.norm.take(take, "norm", "norm")
        if take_projector(take, take.width, "fc1", "fc2") != config.output_width:
            raise ModelError(f"The tower's projector {take.source}* differs in width from its last; download it again.")
    return replace(config, family="qwen3_vl", taps=tuple(sorted(taps))) if taps else config
