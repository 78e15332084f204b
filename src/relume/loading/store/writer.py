"""Writes a cache entry's weights."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from relume.backends.memory import HUGE_PAGE


def write_pieces(file: BinaryIO, pieces: Iterable[NDArray[np.uint8]]) -> str:
    """Write the pieces end to end, and return the hash of it all."""
    digest = xxh3_128()
    with ThreadPoolExecutor(1) as background:
        syncing = background.submit(lambda: None)
        for page in _huge_pages(pieces):
            digest.update(page.data)
            file.write(page.data)
            file.flush()
            if syncing.done():  # the disk works beside the conversion, and the final sync finds little to do
                syncing.result()
                syncing = background.submit(os.fsync, file.fileno())
        syncing.result()
    return digest.hexdigest()


def _huge_pages(pieces: Iterable[NDArray[np.uint8]]) -> Iterator[NDArray[np.uint8]]:
    """The same bytes, cut anew. Each page is valid until the next is asked for.

    Only a file that is written in whole, aligned huge pages does Linux cache in huge pages, ready to be mapped.
    """
    page, filled = np.empty(HUGE_PAGE, np.uint8), 0
    for piece in pieces:
        while len(piece):
            count = min(len(piece), HUGE_PAGE - filled)
            page[filled : filled + count] = piece[:count]
            piece, filled = piece[count:], filled + count
            if filled == HUGE_PAGE:
                yield page
                filled = 0
    yield page[:filled]
