"""What the native and the PyTorch back end both promise of their caches."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from relume.backends.caches import KVGroup, StateGroup
from relume.backends.devices import open_backend
from relume.types.errors import ConfigError

BLOCKS, BLOCK_SIZE = 12, 32


def bytes_of(cache):
    return (cache.slots.numpy() if hasattr(cache, "slots") else cache.blocks).view(np.uint8)


def resident_bytes(array):
    start = array.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
    pages = np.zeros((array.ctypes.data + array.nbytes - start) // mmap.PAGESIZE, np.uint8)
    length = ctypes.c_size_t(len(pages) * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(start), length, ctypes.c_void_p(pages.ctypes.data)) == 0
    return int((pages & 1).sum()) * mmap.PAGESIZE


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take the pages only when they need them")
@pytest.mark.parametrize("device", ["CPU", "TORCH:CPU"])
@pytest.mark.parametrize("group", [KVGroup(3, 4, 200), StateGroup(3, (1001, 20000))], ids=["kv", "state"])
def test_released_blocks_leave_memory_and_the_others_keep_their_content(device, group):
    backend = open_backend(device, 1)
    cache, block_bytes = backend.cache(group, BLOCKS, BLOCK_SIZE), backend.block_bytes(group, BLOCK_SIZE)
    stored = bytes_of(cache)
    assert stored.nbytes == BLOCKS * block_bytes
    stored[...] = 7
    before = resident_bytes(stored)
    backend.release_blocks(cache, range(3, 3))
    backend.release_blocks(cache, range(2, 11))
    assert 8.5 * block_bytes < before - resident_bytes(stored) <= 9 * block_bytes
    for block in (0, 1, 11):
        kept = cache.block(block).numpy().view(np.uint8) if hasattr(cache, "block") else stored[block]
        assert (kept == 7).all()


def test_pytorch_refuses_keys_of_8_bits():
    with pytest.raises(ConfigError, match="no u8 KV cache"):
        open_backend("TORCH:CPU", 1).cache(KVGroup(1, 1, 32, precision="u8"), BLOCKS, BLOCK_SIZE)
