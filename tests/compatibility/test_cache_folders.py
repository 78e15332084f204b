"""A model cache that 0.1.0 wrote still opens. It is built here from a real manifest, with none of today's code."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from xxhash import xxh3_128_hexdigest

from relume.cli.main import main
from tests.support.loading import entry_folders, flip_byte, load, logit_bits, warnings_in

MANIFEST = Path(__file__).parent / "releases" / "0.1.0-manifest.json"


def write_record(path, record):
    body = json.dumps(record, separators=(",", ":"))
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'{{"checksum": "{xxh3_128_hexdigest(body.encode())}", "record": {body}}}')


def index(cache, file):
    status, digest = file.stat(), xxh3_128_hexdigest(file.read_bytes())
    identity = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    record = cache / "relume-index" / f"{xxh3_128_hexdigest(bytes(file))}.json"
    write_record(record, {"path": str(file), "identity": identity, "digest": digest})
    return digest


@pytest.fixture
def old(private_cache_dir, tiny_llama, tiny_llama_gguf):
    """The entry for `tiny_llama_gguf`, under its true name. Its weights are NaN, so that any use would show."""
    manifest = json.loads(MANIFEST.read_text())
    key = json.dumps([{"weights.0": index(private_cache_dir, tiny_llama_gguf)}, manifest["settings"]], sort_keys=True)
    folder = private_cache_dir / f"relume-{xxh3_128_hexdigest(key.encode())}"
    folder.mkdir()
    (folder / "lock").touch()
    (folder / "weights.bin").write_bytes(b"\xff" * manifest["layout"]["size"])
    shutil.copy(tiny_llama / "tokenizer.json", folder)
    digests = {"weights.bin": index(private_cache_dir, folder / "weights.bin")}
    digests["tokenizer.json"] = xxh3_128_hexdigest((folder / "tokenizer.json").read_bytes())
    write_record(folder / "manifest.json", manifest | {"entry": folder.name, "digests": digests})
    return folder


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_it_is_listed(old, capsys):
    assert main(["cache", "list"]) == 0
    _, row, total = capsys.readouterr().out.splitlines()
    assert row.endswith("tiny-llama.gguf (decoder, cpu-1, from an older release)")
    assert total.startswith("1 entry")


def test_it_is_verified(old):
    assert main(["cache", "verify"]) == 0
    assert old.exists()
    flip_byte(old / "weights.bin")
    assert main(["cache", "verify"]) == 1
    assert not old.exists()


def test_it_is_pruned_with_its_record_but_only_over_the_limit(old):
    records = old.parent / "relume-index"
    assert main(["cache", "prune"]) == 0
    assert old.exists() and len(list(records.iterdir())) == 2
    assert main(["cache", "prune", "--all"]) == 0
    assert not old.exists() and len(list(records.iterdir())) == 1


def test_a_load_builds_a_new_entry_beside_it(old, tiny_llama_gguf, caplog):
    expected = logit_bits(load(tiny_llama_gguf))
    loads = [load(tiny_llama_gguf, old.parent) for _ in range(2)]
    assert [(loaded.report.cache, logit_bits(loaded)) for loaded in loads] == [("miss", expected), ("hit", expected)]
    assert old in entry_folders(old.parent)
    assert main(["cache", "verify"]) == 0
    assert not warnings_in(caplog)


def test_it_makes_room_before_an_entry_that_was_used_longer_ago(old, tiny_llama, tiny_llama_gguf):
    load(tiny_llama, old.parent)
    [current] = set(entry_folders(old.parent)) - {old}
    os.utime(current / "manifest.json", (1000, 1000))
    assert load(tiny_llama_gguf, old.parent, cache_limit=int(2.5 * size_of(old))).report.cache == "miss"
    assert (old.exists(), current.exists()) == (False, True)


def test_it_gives_way_on_a_full_disk(old, tiny_llama, tiny_llama_gguf, monkeypatch, caplog):
    load(tiny_llama, old.parent)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0 if old.exists() else 10**9))
    assert load(tiny_llama_gguf, old.parent).report.cache == "miss"
    assert len(entry_folders(old.parent)) == 2 and not old.exists()
    assert not warnings_in(caplog)
