"""Where a prompt's pictures lie among its tokens, and what that changes for the scheduler and the runner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(slots=True, eq=False)
class Tile:
    """The tokens from `start` up to `end`, whose embeddings come from one pass of the tower."""

    start: int
    grid: tuple[int, int]  # columns and rows of tokens
    key: int  # a hash of its content, below 0 so that it is no token's id
    pixels: "Callable[[], Image] | None"  # until `rows` are known
    rows: NDArray[np.float32] | None = None

    @property
    def end(self) -> int:
        return self.start + self.grid[0] * self.grid[1]


class Pictures:
    """The tiles of one prompt, in order. All of a request's sequences share it."""

    def __init__(self, tiles: Sequence[Tile], mutual: bool = False, grid_positions: bool = False) -> None:
        self.tiles, self.mutual = tiles, mutual
        self._positions = _grid_positions(tiles) if grid_positions else None

    def within(self, start: int, end: int) -> list[Tile]:
        if start >= min(end, self.tiles[-1].end):
            return []
        return [tile for tile in self.tiles if tile.start < end and start < tile.end]

    def content(self, tokens: list[int], start: int, end: int) -> tuple[int, ...]:
        """These tokens with each tile's hash in place of its placeholders, which are the same for all pictures."""
        content = tokens[start:end]
        for tile in self.within(start, end):
            first, last = max(start, tile.start), min(end, tile.end)
            content[first - start : last - start] = [tile.key] * (last - first)
        return tuple(content)

    def split_by(self, end: int) -> Tile | None:
        """The tile, if any, whose tokens see each other and would be parted by a pass that ends here."""
        return next((tile for tile in self.tiles if tile.start < end < tile.end), None) if self.mutual else None

    def reach(self, start: int, end: int) -> tuple[int, Tile | None]:
        """Where a chunk that was to stop at `end` does stop, and the tile that it waits for there."""
        if tile := self.split_by(end):
            end = tile.start if tile.start > start else tile.end
        for tile in self.within(start, end):
            if tile.rows is None:
                return max(start, tile.start), tile
        return end, None

    def positions(self, start: int, end: int) -> NDArray[np.int32]:
        """The three rope positions of each of these tokens."""
        indices = np.arange(start, end, dtype=np.int32)[:, None]
        if self._positions is None:
            return indices
        known = np.minimum(indices, len(self._positions) - 1)  # past the last tile, text counts on
        positions: NDArray[np.int32] = self._positions[known[:, 0]] + (indices - known)
        return positions


def _grid_positions(tiles: Sequence[Tile]) -> NDArray[np.int32]:
    """Up to the first token after the last tile. A tile takes as many positions as its longer side has tokens."""
    positions, index, position = np.empty((tiles[-1].end + 1, 3), np.int32), 0, 0
    for tile in tiles:
        positions[index : tile.start] = np.arange(position, position + tile.start - index)[:, None]
        position += tile.start - index
        columns, rows = tile.grid
        positions[tile.start : tile.end] = position + np.indices((1, rows, columns)).reshape(3, -1).T
        index, position = tile.end, position + max(tile.grid)
    positions[index] = position
    return positions
