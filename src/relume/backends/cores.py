"""How many threads this process can keep busy. Kernels and conversion both follow it."""

import math
import os
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from relume.backends.system_files import control_groups, read

_CPUS = "sys/devices/system/cpu"
_SLOW_CAPACITY = 0.5  # of the fastest core's
_MOST_SLOW_FOR_A_FAST = 2  # more slow cores than this do too much of the work to be left out
_LARGEST_BIG_LITTLE = 32  # cores; a larger machine is a server, and is spared reading a file for each


def default_threads(root: Path = Path("/")) -> int:
    """The physical cores that this process may run on, within its container's quota, less the much slower ones.

    Threads take each other's tasks, so a core that is somewhat slower still helps. A much slower one holds up all the
    others with its last task of every kernel.
    """
    fast, slow = _mac_cores() if sys.platform == "darwin" else _linux_cores(root)
    cores = fast if slow <= _MOST_SLOW_FOR_A_FAST * fast else fast + slow
    # Rounded down, because threads that use up the quota are all stopped until the next period.
    return max(1, math.floor(min([cores or os.cpu_count() or 1, *_quotas(root)])))


def _linux_cores(root: Path) -> tuple[int, int]:
    """How many are fast and how many slow. Both are 0 on a system that does not tell."""
    cores = _allowed_cores(root)
    slow = _low_power_island(root, cores) or _little_cores(root, cores)
    return len(cores) - len(slow), len(slow)


def _allowed_cores(root: Path) -> set[int]:
    """One logical CPU of each."""
    cores, seen = set(), set[int]()
    for cpu in os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ():
        if cpu not in seen:
            cores.add(cpu)
            seen |= _cpu_list(root / f"{_CPUS}/cpu{cpu}/topology/thread_siblings_list")
    return cores


def _low_power_island(root: Path, cores: set[int]) -> set[int]:
    """Intel's efficiency cores that lie outside the L3 cache. Those that share it are fast enough."""
    efficient = _cpu_list(root / "sys/devices/cpu_atom/cpus") | _cpu_list(root / "sys/devices/cpu_lowpower/cpus")

    def has_l3(cpu: int) -> bool:
        return (root / f"{_CPUS}/cpu{cpu}/cache/index3").exists()

    outside = {cpu for cpu in cores & efficient if not has_l3(cpu)}
    return outside if outside and any(map(has_l3, cores)) else set()


def _little_cores(root: Path, cores: set[int]) -> set[int]:
    """By the capacity that the kernel's scheduler credits each with, as on Arm's big.LITTLE."""
    if len(cores) > _LARGEST_BIG_LITTLE:
        return set()
    texts = {cpu: read(root / f"{_CPUS}/cpu{cpu}/cpu_capacity").strip() for cpu in cores}
    capacities = {cpu: int(text) for cpu, text in texts.items() if text.isdecimal()}
    fastest = max(capacities.values(), default=0)
    return {cpu for cpu, capacity in capacities.items() if capacity < _SLOW_CAPACITY * fastest}


def _cpu_list(path: Path) -> set[int]:
    """From a file that reads like "0-3,8"."""
    spans = [part.split("-") for part in read(path).strip().split(",")]
    return {cpu for span in spans if all(map(str.isdecimal, span)) for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _mac_cores() -> tuple[int, int]:
    """How many are fast and how many slow. Level 0 is the fastest, and some chips have "Performance" cores below it."""
    fast = slow = 0
    for level in count():
        if not (cores := int.from_bytes(_sysctl(f"hw.perflevel{level}.physicalcpu"), sys.byteorder)):
            break
        if level == 0 or _sysctl(f"hw.perflevel{level}.name").startswith(b"Performance"):
            fast += cores
        else:
            slow += cores
    return fast or int.from_bytes(_sysctl("hw.physicalcpu"), sys.byteorder), slow


def _sysctl(name: str) -> bytes:
    """Empty if macOS has no such value."""
    import ctypes

    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _quotas(root: Path) -> Iterator[float]:
    """The CPU limits, in cores, of this process's control groups and those above them."""
    for folder, version in control_groups(root, "cpu"):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        numbers = " ".join(read(folder / file) for file in files).split()
        if len(numbers) == 2 and numbers[0].isdecimal():  # "max" or -1 is no limit
            yield int(numbers[0]) / int(numbers[1])
