"""What both of Gemma 4's ways to read a picture share: one tile of the picture's shape, which fills a token budget."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from relume.backends.ops import Rows
from relume.formats.reordered_rows import reordered
from relume.models.blocks.block import Scope
from relume.models.conventions import Taker
from relume.models.metadata import MAX_WIDTH, Metadata
from relume.models.towers.config import BICUBIC, TowerConfig, read_colours, require_usual_scaling
from relume.models.towers.tower import Size, Tiling, Tower
from relume.types.errors import ModelError

BUDGETS = (70, 140, 280, 560, 1120)  # the tokens a picture that the models were trained on
USUAL_BUDGET = 280
_UNCHANGED_COLOURS = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}


class Gemma4Pictures(Tower):
    tag = placeholder = "<|image|>"
    marker = "<|image>"
    mutual = True

    @property
    def fewest_tokens(self) -> int:
        return BUDGETS[0]

    def tiling(self, size: Size, most_tokens: int | None) -> Tiling:
        """A small picture is scaled up."""
        budget = max(each for each in BUDGETS if each <= (most_tokens or self.config.budget))
        unit = self.config.patch_size * self.config.merge
        factor = math.sqrt(budget * unit**2 / (size[0] * size[1]))
        longest = min(budget, self._side // self.config.merge)  # a strip may be no longer than the learned positions
        columns, rows = (min(max(1, math.floor(factor * side / unit)), longest) for side in size)
        return Tiling((columns, rows), ["<|image>", "<image|>"], [(columns * unit, rows * unit)])

    def _grid(self, tile: Image) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Each patch's column and row."""
        rows, columns = np.indices((tile.height // self.config.patch_size, tile.width // self.config.patch_size))
        return columns.ravel().astype(np.int32), rows.ravel().astype(np.int32)

    def _add_positions(self, scope: Scope, x: Rows, columns: Rows, rows: Rows) -> Rows:
        ops = scope.ops
        x = ops.add(x, ops.embed(scope.weight("columns.positions"), columns))
        return ops.add(x, ops.embed(scope.weight("rows.positions"), rows))

    def _project(self, scope: Scope, x: Rows) -> Rows:
        return scope.linear(self.config.norm.forward(scope, x, "projector_norm"), "projector")


def read_processor(images: Metadata, patch_size: int, merge: int) -> dict[str, Any]:
    """The fields of a `TowerConfig` that transformers' image processor decides."""
    require_usual_scaling(images)
    images.refuse("patch_size", unless=patch_size)
    images.refuse("pooling_kernel_size", unless=merge)
    if (budget := images.count("max_soft_tokens", BUDGETS[-1], USUAL_BUDGET)) not in BUDGETS:
        raise images.invalid("max_soft_tokens", f"one of {', '.join(map(str, BUDGETS))}")
    stated = images if images.flag("do_normalize", False) else Metadata({})
    colours = read_colours(stated.with_defaults(_UNCHANGED_COLOURS))
    return {
        "budget": budget,
        "resample": images.count("resample", 5, BICUBIC, least=0),
        "channels_last": True,
        **colours,
    }


def usual_processor(keys: Metadata) -> dict[str, Any]:
    """As `read_processor`, for a GGUF, which states only its colours."""
    return {"budget": USUAL_BUDGET, "resample": BICUBIC, **read_colours(keys.with_defaults(_UNCHANGED_COLOURS))}


def take_ends(config: TowerConfig, take: Taker, axis_last: bool = False) -> TowerConfig:
    """The two tables of positions, which are one tensor, and the projector. `axis_last` has their rows take turns."""
    side = take.weights.height(take.spell("position_embd.weight"), MAX_WIDTH, axis=0 if axis_last else 1)
    if side < config.merge:
        raise ModelError("The vision tower has too few learned positions for one token; download it again.")
    both = take.rows("position_embd.weight", *((side, 2) if axis_last else (2, side)), config.width)
    for axis, name in enumerate(("columns", "rows")):
        table = reordered(both, np.arange(axis, 2 * side, 2)) if axis_last else both.section(axis * side, side)
        take.keep_matrix(f"{name}.positions", [table])
    config.norm.take(take, "projector_norm", "")
    output_width = take.height("projector.weight")
    take.linear("projector", {"projector": output_width})
    return replace(config, tile_size=side * config.patch_size, output_width=output_width)
