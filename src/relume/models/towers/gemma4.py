"""Gemma 4's tower: layers like its decoder's with rope by column and row, and a square of patches' mean as a token."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from PIL.Image import Image

from relume.backends.backend import Inputs
from relume.backends.ops import Activation, Ops, Rows
from relume.models import metadata as limits
from relume.models.blocks.block import Scope
from relume.models.blocks.clipped import Clip, ClippedAttention, ClippedDense
from relume.models.blocks.norm import Norm
from relume.models.conventions import Convention, Taker
from relume.models.hf_config import ACTIVATIONS
from relume.models.layer import Layer
from relume.models.metadata import Metadata
from relume.models.stack import Stack
from relume.models.towers.config import MAX_MERGE, MAX_PATCH, TowerConfig, axial_rope
from relume.models.towers.gemma4_pictures import Gemma4Pictures, read_processor, take_ends, usual_processor
from relume.models.towers.tensors import MMPROJ, take_patches
from relume.models.towers.tower import squares, whole_span
from relume.models.weights import Weights

_DEFAULTS = {"hidden_size": 768, "num_hidden_layers": 16, "num_attention_heads": 12, "num_key_value_heads": 12}
_DEFAULTS |= {"head_dim": 64, "patch_size": 16, "pooling_kernel_size": 3}
_ROPE_BASE = 100
_ATTENTION = {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_output": "o_proj"}
_FEED_FORWARD = {"ffn_gate": "gate_proj", "ffn_up": "up_proj", "ffn_down": "down_proj"}
_CLIPPED = {name: f"self_attn.{module}" for name, module in _ATTENTION.items()}
_CLIPPED |= {name: f"mlp.{module}" for name, module in _FEED_FORWARD.items()}
_HF = Convention(
    "encoder.layers.{}.",
    {
        **_CLIPPED,
        **{f"{name}.weight": f"{module}.linear.weight" for name, module in _CLIPPED.items()},
        "patch_embd": "patch_embedder.input_proj",
        "position_embd.weight": "patch_embedder.position_embedding_table",
        "attn_norm": "input_layernorm",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
        "projector": "embed_vision.embedding_projection",
    },
)
_MMPROJ = replace(MMPROJ, optional_biases=False).with_names(
    {
        "post_attention_norm": "attn_post_norm",
        "post_ffw_norm": "ffn_post_norm",
        "layer_output_scale": "out_scale",
        "std_bias": "v.std_bias",
        "std_scale": "v.std_scale",
        "projector": "mm.input_projection",
    }
)


class Gemma4(Gemma4Pictures):
    def inputs(self, tile: Image) -> Inputs:
        columns, rows = self._grid(tile)
        merged = squares(rows[-1] + 1, columns[-1] + 1, self.config.merge)
        patches = 2 * self._patches(tile) - 1
        return patches, columns, rows, np.stack([columns, rows], axis=1), *whole_span(len(rows)), merged

    def forward(self, ops: Ops, *inputs: Rows) -> Rows:
        patches, columns, rows, places, first, last, merged = inputs
        scope, width, count = Scope(ops, self._weights), self.config.width, self.config.merge**2
        x = self._add_positions(scope, scope.linear(patches, "patches"), columns, rows)
        x = self.config.stack.encode(scope, x, places, {0: (first, last)})
        x = ops.scale(reduce(ops.add, ops.split(ops.take_rows(x, merged), [width] * count)), width**0.5 / count)
        if "standard_factors" in self._weights:
            x = ops.scale_columns(x, None, scope.weight("standard_offsets"))
            x = ops.scale_columns(x, scope.weight("standard_factors"))
        return self._project(scope, x)


def from_hf(settings: Metadata, images: Metadata, weights: Weights) -> TowerConfig:
    text = settings.section("text_config")
    if text.get("hidden_size_per_layer_input") != 0:
        text.refuse("pad_token_id", unless=0)  # pictures get its per-layer embeddings, and the engine gives token 0's
    vision = settings.section("vision_config").with_defaults(_DEFAULTS)
    rope = vision.section("rope_parameters")
    rope.choice("rope_type", {"axial": None, "default": None}, "axial")
    rope.refuse_all_but(("rope_type", "rope_theta"))
    base = rope.number("rope_theta", vision.get("rope_theta", _ROPE_BASE))
    activation = vision.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    take = Taker(weights, _HF, vision.count("hidden_size", limits.MAX_WIDTH))
    heads, kv_heads = (vision.count(f"num_{kind}_heads", limits.MAX_HEADS) for kind in ("attention", "key_value"))
    if heads % kv_heads:
        raise vision.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if not vision.flag("use_clipped_linears", False):  # then transformers does not read them
        weights.discard(".input_min", ".input_max", ".output_min", ".output_max")
    norm, head_size = Norm(vision.number("rms_norm_eps", 1e-6)), vision.count("head_dim", limits.MAX_HEAD_SIZE)
    attention = ClippedAttention(heads, kv_heads, head_size, 1.0, axial_rope(head_size, base))
    stack = _stack(take, vision.count("num_hidden_layers", limits.MAX_LAYERS), attention, activation, norm)
    patch_size, merge = vision.count("patch_size", MAX_PATCH), vision.count("pooling_kernel_size", MAX_MERGE)
    take.linear("patches", {"patch_embd": take.width}, 3 * patch_size**2)
    processor = read_processor(images, patch_size, merge)
    return _take(_config(take, stack, patch_size, merge, processor), take, vision.flag("standardize", False))


def from_gguf(clip: Metadata, weights: Weights) -> TowerConfig:
    """Ollama's files have the same keys and tensors beside the decoder's."""
    keys = clip.under("vision.")
    weights.rename("model.vision_tower.std_", "v.std_")  # some of them keep transformers' names for these two
    take = Taker(weights, _MMPROJ, keys.count("embedding_length", limits.MAX_WIDTH))
    heads = keys.count("attention.head_count", limits.MAX_HEADS)
    head_size = weights.height(take.layer(0).spell("attn_q_norm.weight"), limits.MAX_HEAD_SIZE)
    kv_heads = max(1, take.layer(0).height("attn_k.weight") // head_size)
    if heads % kv_heads:
        raise keys.invalid("attention.head_count", f"a multiple of the tower's {kv_heads} heads for keys")
    attention = ClippedAttention(heads, kv_heads, head_size, 1.0, axial_rope(head_size, _ROPE_BASE))
    if take.layer(0).has("attn_q.input_min"):
        weights.discard_under("v.clamp_data")  # Ollama's second copy of the bounds
    norm = Norm(keys.number("attention.layer_norm_epsilon"))
    stack = _stack(take, keys.count("block_count", limits.MAX_LAYERS), attention, "gelu_tanh", norm)
    patch_size, merge = keys.count("patch_size", MAX_PATCH), keys.count("projector.scale_factor", MAX_MERGE, 3)
    config = _config(take, stack, patch_size, merge, usual_processor(keys))
    take_patches(config, take, "patches", "patch_embd.weight")
    return _take(config, take, take.has("std_scale"))


def _stack(take: Taker, layers: int, attention: ClippedAttention, activation: Activation, norm: Norm) -> Stack:
    attention = replace(attention, head_norm=norm, value_norm=replace(norm, weighted=False))

    def read(layer: Taker) -> Layer:
        mixer = replace(attention, clips=tuple(Clip.read(layer, name) for name in _ATTENTION))
        clips = tuple(Clip.read(layer, name) for name in _FEED_FORWARD)
        dense = ClippedDense(layer.height("ffn_up.weight"), activation, clips=clips)
        return Layer(mixer, dense, norm, branch_norm=norm, scaled=layer.has("layer_output_scale.weight"))

    return Stack(tuple(read(take.layer(index)) for index in range(layers)))


def _config(take: Taker, stack: Stack, patch_size: int, merge: int, processor: Mapping[str, Any]) -> TowerConfig:
    norm = replace(stack.layers[0].norm, weighted=False)
    return TowerConfig("gemma4", take.width, stack, norm, patch_size, merge=merge, **processor)


def _take(config: TowerConfig, take: Taker, standardised: bool) -> TowerConfig:
    config.stack.take(take)
    if standardised:
        take.keep_vector("standard_offsets", -take.values("std_bias", take.width))
        take.keep_vector("standard_factors", take.values("std_scale", take.width))
    return take_ends(config, take)
