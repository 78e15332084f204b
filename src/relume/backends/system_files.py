"""Linux's files about this process and its container. Other systems have none, which reads as no limit."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class ControlGroup(NamedTuple):
    folder: Path
    version: int  # of cgroups, which decides the names of the files


def control_groups(root: Path, controller: str) -> Iterator[ControlGroup]:
    """This process's groups that may limit "cpu" or "memory", and those above them."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)  # version 2 names no controllers
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                yield ControlGroup(root / "sys/fs/cgroup" / controllers / level, 1 if controllers else 2)


def read(path: Path) -> str:
    """Empty if there is no such file."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
