import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from relume.backends.cores import default_threads
from relume.backends.devices import open_backend
from relume.types.errors import ConfigError

X = np.arange(64 * 4096, dtype=np.float32).reshape(64, -1)


def doubles(threads):
    return np.array_equal(open_backend("CPU", threads).run(lambda ops, x: ops.add(x, x), [X]), 2 * X)


def test_callers_on_several_threads_share_the_pool():
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(doubles, [1, 2, 3, 8] * 25))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_other_thread_counts_keep_the_pools_threads():
    def threads():
        return {task.name for task in Path("/proc/self/task").iterdir()}

    assert doubles(5)
    before = threads()
    assert all(map(doubles, [2, 5, 3, 1, 4, 5]))
    assert threads() <= before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_its_own_threads():
    assert doubles(2)
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        os._exit(0 if doubles(2) and doubles(3) else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert doubles(2)


SIBLINGS = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)
}
V2, V1 = {"proc/self/cgroup": "0::/pod/box\n"}, {"proc/self/cgroup": "5:memory:/box\n4:cpu,cpuacct:/box\n"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        (SIBLINGS, 4),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "max 100000\n"}, 8),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "250000 100000\n"}, 2),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "max 100000\n", "sys/fs/cgroup/pod/cpu.max": "300000 100000\n"}, 3),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000\n"}, 1),
        (V1 | {f"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_{n}_us": v for n, v in [("quota", "500"), ("period", "100")]}, 5),
        (V1 | {f"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_{n}_us": v for n, v in [("quota", "-1"), ("period", "100")]}, 8),
    ],
)
def test_default_threads_respect_affinity_cores_and_quotas(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert default_threads(tmp_path) == expected


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(ConfigError, match="threads must be from 1 to 1024"):
        open_backend("CPU", 100_000)
    monkeypatch.setenv("RELUME_ISA", "mmx")
    with pytest.raises(ConfigError, match=r"RELUME_ISA is 'mmx'.*portable"):
        open_backend("CPU")
