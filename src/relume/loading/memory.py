"""Memory for weights: mapping their file, and whether they fit."""

import logging
import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from relume.loading.options import format_size

log = logging.getLogger("relume")


def map_file(file: BinaryIO) -> NDArray[np.uint8]:
    """A read-only view that processes share. It outlives both the open file and the file's name."""
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with suppress(AttributeError, OSError):  # only Linux has them, and not every build of it
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def total_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or the limit of this process's container if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _limit_files(root):
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(file.read_bytes()))
    return min(limits)


def _limit_files(root: Path) -> list[Path]:
    """Where this process's control groups and their ancestors keep a memory limit, in both versions of cgroups."""
    places = {"": ("sys/fs/cgroup", "memory.max"), "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes")}
    files = []
    with suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controller, group_name = line.split(":", 2)
            if controller in places:
                mount, name = places[controller]
                group = Path(group_name.lstrip("/"))
                files += [root / mount / level / name for level in (group, *group.parents)]
    return files


def warn_if_too_large(name: str, size: int) -> None:
    if size > (memory := total_memory()):
        log.warning(
            "%s needs %s for its weights, but this machine or container has %s of memory, so it will be very slow "
            "or be stopped. Use a smaller or quantised model.",
            name,
            format_size(size),
            format_size(memory),
        )
