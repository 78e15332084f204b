"""How much memory the machine, the container and the process's own limits leave."""

import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from relume.backends.system_files import control_groups, read

_ROOT = Path("/")


class _CgroupFiles(NamedTuple):
    limit: str
    in_use: tuple[str, ...]  # the lines of memory.stat that cannot be reclaimed at no cost


# By the version of cgroups.
_CGROUPS = {
    2: _CgroupFiles("memory.max", ("anon", "file_mapped")),
    1: _CgroupFiles("memory.limit_in_bytes", ("total_rss", "total_mapped_file")),
}


def total_memory(root: Path = _ROOT) -> int:
    """The machine's memory, or the limit of this process's container if that is lower."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(limit for limit, _, _ in _container_limits(root))])


def available_memory(root: Path = _ROOT) -> int | None:
    """What no process uses now, or None where the system does not tell.

    Linux counts mapped files as available, since it can read them again. Here they are not: they are models' weights.
    """
    machine = _figures(root / "proc/meminfo")
    if "MemAvailable" not in machine:
        return None
    amounts = [1024 * (machine["MemAvailable"] - machine.get("Mapped", 0))]
    for limit, folder, files in _container_limits(root):
        figures = _figures(folder / "memory.stat")
        amounts.append(limit - sum(figures.get(name, 0) for name in files.in_use))
    return max(0, min(amounts))


def address_space_left() -> int | None:
    """What `ulimit -v` and `ulimit -d` still let this process reserve, or None if they set no limit."""
    process, amounts = _figures(Path("/proc/self/status")), []
    for kind, name in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            amounts.append(max(0, limit - 1024 * process.get(name, 0)))
    return min(amounts, default=None)


def _container_limits(root: Path) -> Iterator[tuple[int, Path, _CgroupFiles]]:
    """The limits of this process's control groups and of those above them, each with its folder."""
    for folder, version in control_groups(root, "memory"):
        files = _CGROUPS[version]
        if (limit := read(folder / files.limit).strip()).isdecimal():  # or else it is "max"
            yield int(limit), folder, files


def _figures(path: Path) -> dict[str, int]:
    """Of a file in which each line is a name and a number."""
    rows = (line.split() for line in read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
