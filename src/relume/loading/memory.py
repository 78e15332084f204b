"""Memory for weights: mapping their file, and whether they fit."""

import logging
import mmap
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from relume.backends.host_memory import total_memory
from relume.loading.options import format_size

log = logging.getLogger("relume")


def map_file(file: BinaryIO) -> NDArray[np.uint8]:
    """A read-only view that processes share. It outlives both the open file and the file's name."""
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with suppress(AttributeError, OSError):  # only Linux has them, and not every build of it
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def warn_if_too_large(name: str, size: int) -> None:
    if size > (memory := total_memory()):
        log.warning(
            "%s needs %s for its weights, but this machine or container has %s of memory, so it will be very slow "
            "or be stopped. Use a smaller or quantised model.",
            name,
            format_size(size),
            format_size(memory),
        )
