"""Runs the vision tower, and keeps what it made by content hash."""

import logging
from collections import OrderedDict
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from relume.engine.graph_cache import GraphCache
from relume.engine.pictures import Pictures, Tile
from relume.engine.warm_up import warm_up_tower

if TYPE_CHECKING:
    from relume.loading.vision import LoadedTower

logger = logging.getLogger("relume")

CACHE_BYTES = 256 << 20
# A graph keeps its buffers. Beyond this they take hundreds of megabytes, and recording saves no time that shows.
GRAPH_PATCHES = 2048
LARGE_TILE = 4096  # tokens. A phone's photograph gives Qwen 15,000, and attention grows with their square


class TileEncoder:
    def __init__(self, loaded: "LoadedTower", graphs: GraphCache) -> None:
        self.tower, self._backend, self._graphs = loaded.tower, loaded.backend, graphs
        self._cache: OrderedDict[int, NDArray[np.float32]] = OrderedDict()  # least recently used first
        self._cached_bytes = 0

    def warm_up(self, most_tokens: int | None) -> None:
        warm_up_tower(self.tower, self._backend, most_tokens)

    def supply(self, pictures: Pictures, wanted: Tile) -> bool:
        """Fill in all the tiles that are cached, and `wanted`. Returns whether that took the tower."""
        for tile in pictures.tiles:
            if tile.pixels and tile.key in self._cache:
                self._cache.move_to_end(tile.key)
                tile.rows, tile.pixels = self._cache[tile.key], None
        if wanted.pixels is None:
            return False
        if (tokens := wanted.end - wanted.start) > LARGE_TILE:
            logger.warning(
                "A picture takes %d tokens in one pass, which needs much time and memory and cannot be interrupted; "
                "max_image_tokens (--max-image-tokens) scales it down.",
                tokens,
            )
        inputs, forward = self.tower.inputs(wanted.pixels()), self.tower.forward
        if len(inputs[0]) > GRAPH_PATCHES:
            rows = self._backend.run(forward, inputs)
        else:
            rows = self._graphs.run(self._backend, (self.tower, wanted.grid), forward, inputs, sized=True)
        wanted.rows, wanted.pixels = rows.copy(), None
        self._keep(wanted.key, wanted.rows)
        return True

    def _keep(self, key: int, rows: NDArray[np.float32]) -> None:
        self._cache[key] = rows
        self._cached_bytes += rows.nbytes
        while self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
