"""Which cores count towards the default threads, on made-up system files of real CPUs."""

import os
import sys

import pytest

from relume.backends import cores
from relume.backends.cores import default_threads

CPUS = "sys/devices/system/cpu"


def intel(performance, efficient, island=0, threads=2, island_unit="cpu_atom"):
    """Logical CPUs are numbered in this order. Only performance cores have several `threads`."""
    first_efficient = performance * threads
    first_island = first_efficient + efficient
    total, files = first_island + island, {"sys/devices/cpu_core/cpus": f"0-{first_efficient - 1}"}
    files["sys/devices/cpu_atom/cpus"] = (
        f"{first_efficient}-{(total if island_unit == 'cpu_atom' else first_island) - 1}"
    )
    files.setdefault(f"sys/devices/{island_unit}/cpus", f"{first_island}-{total - 1}")
    for cpu in range(total):
        first = cpu - cpu % threads
        siblings = f"{first}-{first + threads - 1}" if cpu < first_efficient else str(cpu)
        files[f"{CPUS}/cpu{cpu}/topology/thread_siblings_list"] = siblings
        for index in range(4 if cpu < first_island else 3):
            files[f"{CPUS}/cpu{cpu}/cache/index{index}/level"] = str(max(1, index))
    return files


def arm(*clusters):
    """Each is a number of cores and their capacity."""
    capacities = [capacity for number, capacity in clusters for _ in range(number)]
    return {f"{CPUS}/cpu{cpu}/cpu_capacity": str(capacity) for cpu, capacity in enumerate(capacities)}


METEOR_LAKE, RK3588 = intel(6, 8, island=2), arm((4, 414), (4, 1024))
WITHOUT_CACHES = {name: text for name, text in METEOR_LAKE.items() if "/cache/" not in name}
QUOTA = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "300000 100000"}
MACHINES = {
    "Core i9-13900K": (intel(8, 16), range(32), 24),
    "Core Ultra 7 155H": (METEOR_LAKE, range(22), 14),
    "Core Ultra 9 285H": (intel(6, 8, island=2, threads=1, island_unit="cpu_lowpower"), range(16), 14),
    "Core Ultra 7 258V": (intel(4, 0, island=4, threads=1), range(8), 4),
    "only the island allowed": (METEOR_LAKE, [20, 21], 2),
    "two threads of a core, and some of each other kind": (METEOR_LAKE, [0, 1, 12, 13, 20], 3),
    "no caches shown": (WITHOUT_CACHES, range(22), 16),
    "RK3588": (RK3588, range(8), 4),
    "RK3399": (arm((4, 381), (2, 1024)), range(6), 2),
    "Snapdragon 8 Gen 2": (arm((3, 280), (4, 855), (1, 1024)), range(8), 5),
    "Helio G99, with six little cores of eight": (arm((6, 380), (2, 1024)), range(8), 8),
    "GB10": (arm((5, 718), (5, 997), (5, 731), (5, 1024)), range(20), 20),
    "Altra Max": (arm((128, 1024)), range(128), 128),
    "only little cores allowed": (RK3588, range(4), 4),
    "one big core allowed": (RK3588, range(5), 5),
    "a quota": (RK3588 | QUOTA, range(8), 3),
}


@pytest.mark.parametrize(("files", "allowed", "expected"), MACHINES.values(), ids=MACHINES)
def test_linux_leaves_out_only_much_slower_cores(tmp_path, monkeypatch, files, allowed, expected):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert default_threads(tmp_path) == expected


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        pytest.param([("Performance", 8), ("Efficiency", 2)], 8, id="M1 Pro"),
        pytest.param([("Performance", 4), ("Efficiency", 6)], 4, id="M4"),
        pytest.param([("Super", 6), ("Performance", 12)], 18, id="M5 Pro"),
        pytest.param([("", 4), ("", 4)], 4, id="no names"),
        pytest.param([], 6, id="no levels"),
    ],
)
def test_macos_leaves_out_efficiency_cores(tmp_path, monkeypatch, levels, expected):
    values = {"hw.physicalcpu": (sum(number for _, number in levels) or 6).to_bytes(4, sys.byteorder)}
    for level, (name, number) in enumerate(levels):
        values[f"hw.perflevel{level}.name"] = name.encode() + b"\0"
        values[f"hw.perflevel{level}.physicalcpu"] = number.to_bytes(4, sys.byteorder)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(cores, "_sysctl", lambda name: values.get(name, b""))
    assert default_threads(tmp_path) == expected
