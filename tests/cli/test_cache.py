import pytest

from relume.cli.main import main
from relume.loading.store.cache import ModelCache
from tests.support.loading import entry_folders, flip_byte, load


@pytest.fixture
def cache(private_cache_dir, tiny_llama, tiny_llama_gguf):
    load(tiny_llama, private_cache_dir, quantize="q8_0"), load(tiny_llama_gguf, private_cache_dir)
    return private_cache_dir


@pytest.mark.parametrize("command", ["list", "verify", "prune"])
def test_an_absent_folder_is_an_empty_cache_and_is_not_made(tmp_path, command, capsys):
    assert main(["cache", command, "--cache-dir", str(tmp_path / "absent")]) == 0
    assert str(tmp_path / "absent") in capsys.readouterr().out
    assert not (tmp_path / "absent").exists()


def test_list_names_each_model(cache, capsys):
    assert main(["cache", "list"]) == 0
    _, *rows, total = capsys.readouterr().out.splitlines()
    assert sum("tiny-llama (decoder, q8_0, " in row for row in rows) == 1
    assert sum("tiny-llama.gguf (decoder, " in row for row in rows) == 1
    assert total.startswith("2 entries")


@pytest.mark.parametrize("name", ["weights.bin", "tokenizer.json", "vocabulary.bin", "manifest.json"])
def test_verify_finds_a_flipped_byte_and_removes_that_entry(cache, name, capsys, monkeypatch):
    assert main(["cache", "verify"]) == 0
    damaged, sound = entry_folders(cache)
    flip_byte(damaged / name)
    monkeypatch.delattr("relume.loading.store.digests.DigestIndex.digest")  # decay on a disk changes no file time
    assert main(["cache", "verify"]) == 1
    assert "1 of 2 damaged" in capsys.readouterr().out
    assert entry_folders(cache) == [sound]


def test_an_entry_being_written_is_left_alone(cache, capsys):
    entry = ModelCache(cache).entries()[0]
    with entry.locked(0):
        (entry.folder / "manifest.json").unlink()
        assert [main(["cache", *command]) for command in (["list"], ["verify"], ["prune", "--all"])] == [0, 0, 1]
    assert ": being written" in capsys.readouterr().out
    assert entry_folders(cache) == [entry.folder]


def test_prune_keeps_to_the_limit(cache):
    newest = ModelCache(cache).entries()[0]
    for options, left in [([], 2), (["--cache-limit", str(newest.size())], 1), (["--all"], 0)]:
        assert main(["cache", "prune", *options]) == 0
        assert len(entry_folders(cache)) == left
        assert newest.folder.exists() == bool(left)


def test_a_bad_limit_removes_nothing(cache, capsys):
    assert main(["cache", "prune", "--cache-limit", "0,5GB"]) == 1
    assert "such as 20GB" in capsys.readouterr().err
    assert len(entry_folders(cache)) == 2
