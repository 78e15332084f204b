"""Passes that make an accelerator compile its kernels and capture its graphs before a request has to wait for that.

A kernel is compiled for each size of tile, which follows the power of two that a pass's rows round up to.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from relume.backends.caches import CacheGroup, StateGroup
from relume.engine.device_steps import PADDED_SIZES
from relume.engine.replay import Chunk

if TYPE_CHECKING:
    from relume.backends.backend import Backend
    from relume.loading.encoder import LoadedEncoder
    from relume.models.towers.tower import Tower

_PROMPT_TOKENS = 16  # of each sequence; a recurrent layer takes them one by one
_PICTURE_SIDES = (64, 96, 128, 192, 256, 384, 512)  # each has about twice the patches of the one before

NullBlocks = Sequence[tuple[CacheGroup, int]]  # each cache group, with the block that belongs to no sequence


def prompt_passes(groups: NullBlocks, block_size: int, context_length: int, most_tokens: int) -> Iterator[list[Chunk]]:
    """Decoding goes through all the smaller tiles, so one size is enough. A step need not want any logits."""
    length = min(_PROMPT_TOKENS, context_length, most_tokens)
    for logit_rows in (0, 1):
        yield [_chunk(groups, block_size, range(length), logit_rows)] * (most_tokens // length)


def decoding_passes(
    groups: NullBlocks, block_size: int, context_length: int, most_tokens: int
) -> Iterator[list[Chunk]]:
    """The largest first: the later graphs then fit in its memory, and a small graph cache keeps the most used."""
    index = min(1, context_length - 1)  # a draft head may look only at the tokens before its own
    for size, smaller in reversed(list(zip(PADDED_SIZES, (0, *PADDED_SIZES), strict=False))):
        if smaller < most_tokens:
            yield [_chunk(groups, block_size, range(index, index + 1), 1)] * size


def _chunk(groups: NullBlocks, block_size: int, indices: range, logit_rows: int) -> Chunk:
    blocks = -(-indices.stop // block_size)
    tables = [{indices.stop: null} if isinstance(group, StateGroup) else [null] * blocks for group, null in groups]
    return Chunk([0] * len(indices), indices.start, tables, logit_rows, before=[0] * indices.start)


def warm_up_encoder(model: "LoadedEncoder", most_tokens: int) -> None:
    from relume.models.encoder import Text  # a model that generates starts without it

    encoder, backend = model.encoder, model.backend
    for count in (1 << power for power in range(most_tokens.bit_length())):
        for wanted in ((), range(count)):
            backend.run(encoder.forward, encoder.inputs([Text([0])] * count, wanted))
        if head := encoder.config.head:
            backend.run(encoder.head, [np.zeros((count, head[0].inputs), np.float32)])


def warm_up_tower(tower: "Tower", backend: "Backend", most_tokens: int | None) -> None:
    from PIL import Image

    tilings = {(tiling := tower.tiling((side, side), most_tokens)).grid: (side, tiling) for side in _PICTURE_SIDES}
    for side, tiling in tilings.values():
        tile = tower.cut(tower.config, Image.new("RGB", (side, side)), tiling)[0]
        backend.run(tower.forward, tower.inputs(tile))
