import os

import pytest

from relume.loading.store.cache import ModelCache
from tests.support.loading import entry_folders, load, logit_bits, warnings_in
from tests.support.tiny_models import tiny_model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [tiny_model("llama", seed).save_gguf(folder / name) for seed, name in enumerate("abc")]


def cached_names(folder):
    return sorted(entry.manifest()["model"] for entry in ModelCache(folder).entries())


def test_the_least_recently_used_entry_makes_room(tmp_path, models):
    a, b, c = models
    load(a, tmp_path), load(b, tmp_path)
    for entry in ModelCache(tmp_path).entries():
        written = {"a": 1000, "b": 2000}[entry.manifest()["model"]]
        os.utime(entry.folder / "manifest.json", (written, written))
    load(a, tmp_path)
    load(c, tmp_path, cache_limit=int(2.5 * entry.size()))
    assert cached_names(tmp_path) == ["a", "c"]


def test_a_model_over_the_limit_runs_and_evicts_nothing(tmp_path, models, caplog):
    load(models[0], tmp_path)
    assert logit_bits(load(models[1], tmp_path, cache_limit="1kB")) == logit_bits(load(models[1]))
    assert cached_names(tmp_path) == ["a"]
    [warning] = warnings_in(caplog)
    assert "cache_limit is 1.0 kB" in warning


def test_a_model_runs_on_after_its_entry_is_removed_and_written_again(tmp_path, models):
    running = load(models[0], tmp_path), load(models[0], tmp_path)
    ModelCache(tmp_path).prune(0)
    assert not entry_folders(tmp_path)
    assert {logit_bits(loaded) for loaded in running} == {logit_bits(load(models[0], tmp_path))}


def test_an_unfinished_entry_is_removed_only_once_its_writer_is_gone(tmp_path, models):
    load(models[0], tmp_path), load(models[1], tmp_path)
    cache = ModelCache(tmp_path)
    unfinished, whole = cache.entries()
    (unfinished.folder / "manifest.json").unlink()
    with unfinished.locked(0):
        assert cache.prune(10**9) == []
    assert len(cache.prune(10**9)) == 1
    assert entry_folders(tmp_path) == [whole.folder]


def test_other_files_are_never_removed(tmp_path, models):
    load(models[0], tmp_path)
    [entry] = entry_folders(tmp_path)
    names = ["weights.bin", "relume-notes/weights.bin", "elsewhere/manifest.json", f"relume-{'1' * 32}"]
    others = [*(tmp_path / name for name in names), entry / "notes.txt"]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (tmp_path / f"relume-{'2' * 32}").symlink_to(tmp_path / "elsewhere")
    ModelCache(tmp_path).prune(0)
    assert [path.read_text() for path in others] == ["mine"] * len(others)
    assert [load(models[0], tmp_path).report.cache for _ in range(2)] == ["miss", "hit"]
