"""Large private memory that costs nothing until it is touched."""

import mmap
import sys
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from relume.types.errors import RelumeError

HUGE_PAGE = 2 << 20
# Without it Linux refuses to fork a process whose reservations add up to more than memory. Python names it from 3.13.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000) if sys.platform == "linux" else 0


def reserve(size: int) -> NDArray[np.uint8]:
    """Zeroed bytes that never move, on huge pages where the system has them."""
    huge = sys.platform == "linux" and size >= HUGE_PAGE // 2
    length = -(-size // HUGE_PAGE) * HUGE_PAGE if huge else max(size, 1)  # whole huge pages get aligned
    try:
        mapping = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, OverflowError) as error:
        raise RelumeError(f"cannot reserve {size / 2**20:,.0f} MiB of memory: {error}") from None
    if huge:
        with suppress(OSError):  # a kernel built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8, size)
