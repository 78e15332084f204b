"""What all towers share: cutting a tile into patches, and how its tokens enter a prompt."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from relume.backends.backend import Inputs
from relume.backends.ops import Matrix, Ops, Rows, Vector
from relume.models.blocks.block import Scope, Span
from relume.models.towers.config import TowerConfig

Size = tuple[int, int]  # width and height, as in Pillow


class Tiling(NamedTuple):
    """How a picture of some size enters a prompt."""

    grid: Size  # of each tile, in tokens
    texts: Sequence[str]  # before the first tile's tokens, and after each tile's
    scalings: Sequence[Size]  # the sizes that the picture is scaled to, in turn

    @property
    def tiles(self) -> int:
        return len(self.texts) - 1


class Tower(ABC):
    """Turns a tile into the embeddings of its tokens."""

    tag: str  # stands for a picture in the family's prompts and chat template
    after_tag = ""  # where a chat template leaves the placing of pictures to us
    placeholder: str  # the token whose embeddings a tile's replace
    marker = ""  # a token that the decoder's vocabulary must have
    grid_positions = False  # whether the decoder places a tile's tokens by row and column
    mutual = False  # whether a tile's tokens see each other in the decoder, in the layers that allow it

    def __init__(self, config: TowerConfig, weights: Mapping[str, Matrix | Vector]) -> None:
        self.config, self._weights = config, weights
        self._side = config.tile_size // config.patch_size  # of a tile, in patches

    @property
    def fewest_tokens(self) -> int:
        """That a picture can be reduced to."""
        return (self._side // self.config.merge) ** 2

    @abstractmethod
    def tiling(self, size: Size, most_tokens: int | None) -> Tiling: ...

    @classmethod
    def cut(cls, config: TowerConfig, image: Image, tiling: Tiling) -> list[Image]:
        for size in tiling.scalings:
            image = image.resize(size, config.resample)
        return [image]

    @abstractmethod
    def inputs(self, tile: Image) -> Inputs:
        """What `forward` takes for a tile, its patches first."""

    @abstractmethod
    def forward(self, ops: Ops, *inputs: Rows) -> Rows:
        """A row for each of the tile's tokens, in reading order."""

    def _patches(self, tile: Image) -> NDArray[np.float32]:
        """A row for each patch, in reading order. Its values usually go by channel, frame, row and column."""
        config, side = self.config, self.config.patch_size
        rows, columns = tile.height // side, tile.width // side
        pixels = np.asarray(tile)[: rows * side, : columns * side].reshape(rows, side, columns, side, 3)
        values = pixels.transpose(0, 2, 4, 1, 3).reshape(-1, 3, side * side) / np.float32(255)
        values -= np.array(config.mean, np.float32)[:, None]
        values /= np.array(config.std, np.float32)[:, None]
        if config.channels_last:
            values = values.swapaxes(1, 2)
        return np.tile(values, config.frames).reshape(rows * columns, -1)

    def _siglip(self, scope: Scope, patches: Rows, places: Rows, whole: Span) -> Rows:
        x = scope.ops.add(scope.linear(patches, "patches"), scope.ops.embed(scope.weight("positions"), places))
        return self.config.norm.forward(scope, self.config.stack.encode(scope, x, places, {0: whole}), "output_norm")

    def _project_twice(self, scope: Scope, x: Rows) -> Rows:
        return scope.linear(scope.ops.activate(scope.linear(x, "projector.0"), "gelu"), "projector.1")


def whole_span(count: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    return np.zeros(count, np.int32), np.full(count, count - 1, np.int32)


def squares(rows: int, columns: int, side: int) -> NDArray[np.int32]:
    """The patches of a grid, with a row for each square of them."""
    places = np.arange(rows * columns, dtype=np.int32).reshape(rows // side, side, columns // side, side)
    return places.swapaxes(1, 2).reshape(-1, side * side)
