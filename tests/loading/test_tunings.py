"""Kernel settings are timed once for a machine, and remembered beside the model cache."""

import pytest

from relume.backends.cpu import _native, tuner
from relume.backends.cpu.processor import Tuning
from relume.cli.main import main
from relume.loading.store import tunings
from tests.support.loading import flip_byte, load, logit_bits

FOUND = Tuning(2, 512, 4096, 2, 3, 3, 64, 1)


@pytest.fixture
def timings(monkeypatch):
    """The weight types that were timed. A tiny model counts as large enough."""
    timed = []
    monkeypatch.setattr(tunings, "FEWEST_BYTES", 0)
    monkeypatch.setattr(tuner, "tune", lambda processor, runs: timed.append(runs[0].type.name) or FOUND)
    return timed


def test_the_first_load_times_them_and_later_ones_remember(tiny_llama, tmp_path, timings):
    first, later, uncached = load(tiny_llama, tmp_path), load(tiny_llama, tmp_path), load(tiny_llama)
    assert timings == ["F32"]
    assert [each.backend.processor.tuning == FOUND for each in (first, later, uncached)] == [True, True, False]
    assert logit_bits(later) == logit_bits(uncached)


def test_each_cpu_thread_count_and_type_has_its_own(tiny_llama, tmp_path, timings, monkeypatch):
    for _ in range(2):
        for options in ({}, {"threads": 2}, {"quantize": "q8_0"}):
            load(tiny_llama, tmp_path, **options)
    assert timings == ["F32", "F32", "Q8_0"]
    monkeypatch.setattr(_native, "cpu_model", lambda: "another machine that shares the folder")
    load(tiny_llama, tmp_path)
    assert len(timings) == 4


def test_a_damaged_record_is_made_again(tiny_llama, tmp_path, timings):
    load(tiny_llama, tmp_path)
    flip_byte(tmp_path / "relume-tunings-2.json")
    assert [load(tiny_llama, tmp_path).backend.processor.tuning for _ in range(2)] == [FOUND, FOUND]
    assert len(timings) == 2


@pytest.mark.parametrize(
    "obstacle", [("FEWEST_BYTES", 2**20), ("_writable", lambda path: False)], ids=["small", "read-only"]
)
def test_nothing_is_timed_in_vain(tiny_llama, tmp_path, timings, monkeypatch, obstacle):
    monkeypatch.setattr(tunings, *obstacle)
    assert not load(tiny_llama, tmp_path).backend.processor.tuned
    assert not timings


def test_emptying_the_cache_forgets_them(tiny_llama, tmp_path, timings):
    load(tiny_llama, tmp_path)
    assert main(["cache", "prune", "--all", "--cache-dir", str(tmp_path)]) == 0
    load(tiny_llama, tmp_path)
    assert len(timings) == 2
