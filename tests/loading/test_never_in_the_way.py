import os
import resource
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from relume.loading import loader, pieces
from relume.loading.store.cache import ModelCache
from tests.support.loading import entry_folders, flip_byte, load, logit_bits, warnings_in
from tests.support.tiny_models import tiny_model

ROOT = Path(__file__).parents[2]


@pytest.fixture
def model(tiny_llama_gguf):
    return tiny_llama_gguf


@pytest.fixture(scope="module")
def expected(tiny_llama_gguf):
    return logit_bits(load(tiny_llama_gguf))


def flip_byte_unseen(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(path)
    flip_byte(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "removed": Path.unlink,
    "emptied": lambda path: os.truncate(path, 0),
    "cut off": lambda path: os.truncate(path, path.stat().st_size - 1),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "flipped": flip_byte,
    "flipped, with its time put back": flip_byte_unseen,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["manifest.json", "tokenizer.json", "vocabulary.bin", "weights.bin"])
def test_a_damaged_entry_is_replaced(tmp_path, model, expected, name, damage, caplog):
    load(model, tmp_path)
    DAMAGE[damage](entry_folders(tmp_path)[0] / name)
    loads = [load(model, tmp_path) for _ in range(2)]
    assert [(loaded.report.cache, logit_bits(loaded)) for loaded in loads] == [("miss", expected), ("hit", expected)]
    assert not warnings_in(caplog)


def test_a_damaged_index_or_a_copied_cache_still_hits(tmp_path, model):
    load(model, tmp_path / "cache")
    assert load(model, shutil.copytree(tmp_path / "cache", tmp_path / "copy")).report.cache == "hit"
    for record in (tmp_path / "cache/relume-index").iterdir():
        flip_byte(record)
    assert load(model, tmp_path / "cache").report.cache == "hit"


def test_an_entry_under_anothers_name_is_not_served(tmp_path, model, expected):
    load(model, tmp_path / "a"), load(model, tmp_path / "b", quantize="q4_0")
    shutil.copytree(entry_folders(tmp_path / "b")[0], entry_folders(tmp_path / "a")[0], dirs_exist_ok=True)
    assert logit_bits(load(model, tmp_path / "a")) == expected


# Loads into folders 0, 1, 2..., each time dying at the next call that changes a file, until a load gets through.
DYING_WRITERS = """
import itertools, os, sys
from relume.loading.store import writer
from tests.support.loading import load

CHANGES = {"mkdir", "flock", "BufferedRandom.write", "BufferedWriter.write", "utime", "fsync", "replace"}
model, folder = sys.argv[1:]
writer.HUGE_PAGE = 200_000
load(model, folder + "/imports")
for last in itertools.count():
    if os.fork() == 0:
        calls = itertools.count()
        def die(frame, event, function):
            if event == "c_call" and function.__qualname__ in CHANGES and next(calls) == last:
                os._exit(9)
        sys.setprofile(die)
        load(model, f"{folder}/{last}")
        os._exit(0)
    if os.waitstatus_to_exitcode(os.wait()[1]) != 9:
        break
"""


def test_a_writer_killed_at_any_point(tmp_path, model, expected, caplog):
    subprocess.run([sys.executable, "-c", DYING_WRITERS, model, tmp_path], cwd=ROOT, check=True)
    left = {frozenset(file.name for file in cache.glob("*/*")) for cache in tmp_path.iterdir()}
    assert any("weights.bin" in files and "tokenizer.json" not in files for files in left)
    assert any("manifest.new" in files for files in left)
    for cache in tmp_path.iterdir():
        assert logit_bits(load(model, cache)) == expected
        assert [entry.is_sound() for entry in ModelCache(cache).entries()] == [True]
    assert not warnings_in(caplog)


def test_an_interrupted_load_leaves_nothing(tmp_path, model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(pieces.Piece, "pack", interrupt)
    with pytest.raises(KeyboardInterrupt):
        load(model, tmp_path)
    assert not entry_folders(tmp_path)


def test_first_loads_in_several_processes_convert_once(tmp_path, model, expected):
    script = """
import sys, filelock, relume.loading.convert
from tests.support.loading import load, logit_bits
print(flush=True), input()
loaded = load(*sys.argv[1:])
print(loaded.report.cache, logit_bits(loaded).hex())
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", script, model, tmp_path]
    processes = [subprocess.Popen(command, cwd=ROOT, text=True, bufsize=1, **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write("\n")
    outputs = sorted(process.communicate() for process in processes)
    assert outputs == [(f"{cache} {expected.hex()}\n", "") for cache in ("hit", "hit", "miss")]


def test_loads_and_prunes_in_several_threads(tmp_path, model, expected):
    def load_then_prune(index):
        loaded = load(model, tmp_path)
        ModelCache(tmp_path).prune(0 if index % 2 else 10**9)
        return loaded

    with ThreadPoolExecutor(4) as pool:
        assert {logit_bits(loaded) for loaded in pool.map(load_then_prune, range(16))} == {expected}


def assert_runs_with_one_warning(loaded, expected, caplog, reason):
    assert (loaded.report.cache, logit_bits(loaded)) == ("off", expected)
    [warning] = warnings_in(caplog)
    assert reason in warning


def test_a_writer_that_hangs_is_not_waited_for_without_end(tmp_path, model, expected, monkeypatch, caplog):
    load(model, tmp_path)
    [entry] = ModelCache(tmp_path).entries()
    monkeypatch.setattr(loader, "LOCK_WAIT_SECONDS", 0.01)
    with entry.locked(0):
        entry.clear()
        assert_runs_with_one_warning(load(model, tmp_path), expected, caplog, "lock")


def test_a_full_disk(tmp_path, model, expected, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert_runs_with_one_warning(load(model, tmp_path), expected, caplog, "1.0 kB is free")
    assert not entry_folders(tmp_path)


def test_a_write_that_fails_midway(tmp_path, model, expected, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        loaded = load(model, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_runs_with_one_warning(loaded, expected, caplog, "File too large")
    assert not entry_folders(tmp_path)


def test_a_cache_folder_that_is_a_file(tmp_path, model, expected, caplog):
    (tmp_path / "file").write_text("mine")
    assert_runs_with_one_warning(load(model, tmp_path / "file"), expected, caplog, "Not a directory")
    assert (tmp_path / "file").read_text() == "mine"


@contextmanager
def read_only(folder):
    paths = [folder, *folder.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)  # permissions do not bind root
    try:
        yield
    finally:
        os.seteuid(user)
        for path in paths:
            path.chmod(0o755)


def test_a_read_only_folder_serves_what_it_has_and_warns_of_the_rest(tmp_path, model, expected, caplog):
    absent, present = model.read_bytes(), tiny_model("llama", seed=1).save_gguf(tmp_path / "other.gguf").read_bytes()
    with tempfile.TemporaryDirectory() as folder:  # only its owner can reach tmp_path
        load(present, folder)
        with read_only(Path(folder)):
            hit, converted = load(present, folder), load(absent, folder)
    assert hit.report.cache == "hit"
    assert_runs_with_one_warning(converted, expected, caplog, "Permission denied")
