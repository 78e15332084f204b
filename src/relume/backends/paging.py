"""Gives the host's memory back to the system, while its addresses stay valid."""

import ctypes
import mmap
import sys
from functools import cache

# Elsewhere MADV_DONTNEED is only a hint, which frees nothing.
_DISCARD = mmap.MADV_DONTNEED if sys.platform == "linux" else mmap.MADV_FREE


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def discard(address: int, size: int) -> None:
    """Free the whole pages among these bytes of private memory. Their content is lost."""
    start, end = address + -address % mmap.PAGESIZE, (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        # It fails only for locked memory, which is meant to stay.
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _DISCARD)
