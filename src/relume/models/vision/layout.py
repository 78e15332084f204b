"""Where each format keeps a tower's tensors, and how they become its weights."""

import math
from dataclasses import dataclass

import numpy as np

from relume.models.plan import SourceRows
from relume.models.settings import MAX_WIDTH
from relume.models.vision.config import TowerConfig
from relume.models.weights import Weights


@dataclass(frozen=True, slots=True)
class Layout:
    """Tensor names, less ".weight" and ".bias"."""

    patches: str
    positions: str
    output_norm: str
    layer: str  # the prefix of all that follow, with {} for the layer's index
    norms: tuple[str, str]
    qkv: tuple[str, ...]  # three matrices, or all in one
    attention_output: str
    up: str
    down: str
    gate: str = ""  # taken if the file has it


MMPROJ = Layout(
    patches="v.patch_embd",
    positions="v.position_embd",
    output_norm="v.post_ln",
    layer="v.blk.{}.",
    norms=("ln1", "ln2"),
    qkv=("attn_q", "attn_k", "attn_v"),
    attention_output="attn_out",
    up="ffn_up",
    down="ffn_down",
    gate="ffn_gate",
)
# CLIP's and SigLIP's.
HF = Layout(
    patches="embeddings.patch_embedding",
    positions="embeddings.position_embedding",
    output_norm="post_layernorm",
    layer="encoder.layers.{}.",
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.out_proj",
    up="mlp.fc1",
    down="mlp.fc2",
)


@dataclass(frozen=True, slots=True)
class Taker:
    """In each method, `name` is the tower's name for a weight and `source` is the file's."""

    config: TowerConfig
    weights: Weights
    layout: Layout

    def patches(self, name: str, tensor: str, *frames: int) -> None:
        """A convolution whose stride is its size is a matrix over flattened patches."""
        width, side = self.config.width, self.config.patch_size
        kernel = self.weights.take(tensor, width, 3, *frames, side, side, floats=True)
        self.weights.matrices[name] = [SourceRows(kernel.type, width, math.prod(kernel.shape[1:]), kernel.data)]

    def tile_embedding(self, extra_positions: int = 0) -> None:
        config, weights, layout = self.config, self.weights, self.layout
        self.patches("patches", layout.patches + ".weight")
        if layout.patches + ".bias" in weights:
            weights.vectors["patches.bias"] = weights.take_values(layout.patches + ".bias", config.width)
        count = (config.tile_size // config.patch_size) ** 2 + extra_positions
        weights.matrices["positions"] = [weights.take_rows(layout.positions + ".weight", count, config.width)]

    def layers(self) -> None:
        for index in range(self.config.layers):
            self._layer(f"layers.{index}.", self.layout.layer.format(index))

    def _layer(self, name: str, source: str) -> None:
        layout, width = self.layout, self.config.width
        self.norm(name + "attention_norm", source + layout.norms[0])
        qkv = [source + part for part in layout.qkv]
        self.linear(name + "qkv", qkv, width, 3 * width // len(qkv))
        self.linear(name + "attention_output", [source + layout.attention_output], width, width)
        self.norm(name + "feed_forward_norm", source + layout.norms[1])
        up, down = source + layout.up, source + layout.down
        if self._height(down) != width:  # older mmproj files have the two names the wrong way round
            up, down = down, up
        if f"{source}{layout.gate}.weight" in self.weights:
            self.linear(name + "gate", [source + layout.gate], width, self._height(up))
        self.linear(name + "down", [down], self.linear(name + "up", [up], width), width)

    def linear(self, name: str, sources: list[str], columns: int, rows: int = 0) -> int:
        """One matrix, with its bias if it has one, from tensors of `rows` rows each. Returns `rows`."""
        weights, rows = self.weights, rows or self._height(sources[0])
        weights.matrices[name] = [weights.take_rows(source + ".weight", rows, columns) for source in sources]
        if sources[0] + ".bias" in weights:
            biases = [weights.take_values(source + ".bias", rows) for source in sources]
            weights.vectors[name + ".bias"] = np.concatenate(biases)
        return rows

    def norm(self, name: str, source: str) -> None:
        self.weights.vectors[name] = self.weights.take_values(source + ".weight", self.config.width)
        if self.config.norm == "layer":
            self.weights.vectors[name + ".bias"] = self.weights.take_values(source + ".bias", self.config.width)

    def _height(self, source: str) -> int:
        return self.weights.height(source + ".weight", MAX_WIDTH)
