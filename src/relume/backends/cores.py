"""How many threads this process can keep busy. Kernels and conversion both follow it."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from relume.backends.system_files import control_groups, read


def default_threads(root: Path = Path("/")) -> int:
    """The physical cores that this process may run on, within its container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cpus = root / "sys/devices/system/cpu"
    cores = {read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in os.sched_getaffinity(0)}
    # Rounded down, because threads that use up the quota are all stopped until the next period.
    return max(1, math.floor(min([len(cores), *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """The CPU limits, in cores, of this process's control groups and those above them."""
    for folder, version in control_groups(root, "cpu"):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        numbers = " ".join(read(folder / file) for file in files).split()
        if len(numbers) == 2 and numbers[0].isdecimal():  # "max" or -1 is no limit
            yield int(numbers[0]) / int(numbers[1])
