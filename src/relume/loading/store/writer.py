"""Writes a cache entry's weights."""

import os
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from relume.backends.memory import HUGE_PAGE
from relume.loading.stages import Stages


def write_weights(
    file: BinaryIO, convert: Callable[[Callable[[NDArray[np.uint8]], None]], None], stages: Stages
) -> str:
    """Write all that `convert` gives, and return its hash."""
    with ThreadPoolExecutor(1) as background:
        writer = _HugePageWriter(file, stages, background)
        convert(writer.write)
        return writer.finish()


class _HugePageWriter:
    """Writes whole, aligned huge pages: only then does Linux cache the file in huge pages, ready to be mapped."""

    def __init__(self, file: BinaryIO, stages: Stages, background: Executor) -> None:
        self._file = file
        self._stages = stages
        self._page = np.empty(HUGE_PAGE, np.uint8)
        self._filled = 0
        self._digest = xxh3_128()
        self._background = background
        self._syncing = background.submit(lambda: None)

    def write(self, data: NDArray[np.uint8]) -> None:
        while len(data):
            count = min(len(data), HUGE_PAGE - self._filled)
            self._page[self._filled : self._filled + count] = data[:count]
            self._filled += count
            data = data[count:]
            if self._filled == HUGE_PAGE:
                self._flush()

    def finish(self) -> str:
        """Write what is left, and return the hash of it all."""
        self._flush()
        with self._stages.timing("write"):
            self._syncing.result()
        return self._digest.hexdigest()

    def _flush(self) -> None:
        with self._stages.timing("write"):
            page = self._page[: self._filled].data
            self._digest.update(page)
            self._file.write(page)
            self._file.flush()
            if self._syncing.done():  # the disk works beside the conversion, and the final sync finds little to do
                self._syncing.result()
                self._syncing = self._background.submit(os.fsync, self._file.fileno())
        self._filled = 0
