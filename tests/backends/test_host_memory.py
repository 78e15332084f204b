import pytest

from relume.backends.host_memory import available_memory, total_memory


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/\n", {"memory.max": "5000\n"}),
        ("0::/pod/app\n", {"pod/memory.max": "5000\n", "pod/app/memory.max": "max\n"}),
        ("5:cpu:/\n4:memory:/app\n0::/\n", {"memory/app/memory.limit_in_bytes": "5000\n"}),
        ("4:memory:/docker/hidden\n", {"memory/memory.limit_in_bytes": "5000\n"}),
    ],
)
def test_a_containers_limit_counts(tmp_path, groups, limits):
    write_files(tmp_path, {"proc/self/cgroup": groups})
    write_files(tmp_path / "sys/fs/cgroup", limits)
    assert total_memory(tmp_path) == 5000


def test_without_a_limit_the_machine_counts(tmp_path):
    machine = total_memory(tmp_path)
    write_files(tmp_path, {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n"})
    assert total_memory(tmp_path) == machine > 1 << 28


@pytest.mark.parametrize(
    ("files", "available"),
    [
        ({}, 7000 * 1024),
        ({"memory.max": "5000\n", "memory.stat": "anon 1000\nfile 3000\nfile_mapped 500\n"}, 3500),
        ({"memory/memory.limit_in_bytes": "5000\n", "memory/memory.stat": "total_rss 1\ntotal_mapped_file 2\n"}, 4997),
    ],
)
def test_mapped_files_are_not_available(tmp_path, files, available):
    meminfo = "MemTotal: 20000 kB\nMemAvailable:    9000 kB\nMapped:  2000 kB\n"
    write_files(tmp_path, {"proc/self/cgroup": "4:memory:/\n0::/\n", "proc/meminfo": meminfo})
    write_files(tmp_path / "sys/fs/cgroup", files)
    assert available_memory(tmp_path) == available


def test_a_system_may_not_tell_what_is_available(tmp_path):
    assert available_memory(tmp_path) is None
