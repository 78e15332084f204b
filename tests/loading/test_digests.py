import os
import time

import pytest
from xxhash import xxh3_128_hexdigest

from relume.loading.store import digests
from relume.loading.store.digests import DigestIndex, Identity
from relume.loading.store.records import encode_record, read_record


@pytest.fixture
def file(tmp_path):
    (tmp_path / "file").write_bytes(b"old" * 100_000)
    return tmp_path / "file"


@pytest.fixture
def digest(tmp_path):
    def digest(path):
        with path.open("rb") as stream:
            return DigestIndex(tmp_path / "index").digest(path, stream)

    return digest


@pytest.fixture
def settled(monkeypatch):
    """Files count as old at once."""
    monkeypatch.setattr(digests, "TIME_STEP_NS", -(10**9))


def test_an_untouched_file_is_read_once(file, digest, settled, monkeypatch):
    assert digest(file) == xxh3_128_hexdigest(file.read_bytes())
    monkeypatch.delattr(digests, "hash_file")
    assert digest(file) == xxh3_128_hexdigest(file.read_bytes())


def test_a_write_shows_though_size_and_time_are_put_back(file, digest, settled):
    digest(file)
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_bytes(b"new" * 100_000)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digest(file) == xxh3_128_hexdigest(b"new" * 100_000)


def test_a_write_within_one_tick_of_a_coarse_clock_shows(file, digest, monkeypatch):
    now = time.time_ns()
    monkeypatch.setattr(time, "time_ns", lambda: now + 1_900_000_000)
    monkeypatch.setattr(Identity, "of", lambda file: Identity(300_000, now, now, 1))
    digest(file)
    file.write_bytes(b"new" * 100_000)
    assert digest(file) == xxh3_128_hexdigest(b"new" * 100_000)


def test_tidying_drops_only_the_records_of_lost_files(tmp_path, file, digest, settled):
    (tmp_path / "lost").write_bytes(b"lost")
    digest(file), digest(tmp_path / "lost")
    (tmp_path / "lost").unlink()
    (tmp_path / "index/notes.json").write_text("{}")
    DigestIndex(tmp_path / "index").tidy()
    (tmp_path / "index/notes.json").unlink()
    assert [read_record(path)["path"] for path in (tmp_path / "index").iterdir()] == [str(file)]


def test_any_damage_to_a_record_shows(file):
    content = encode_record({"size": 10})
    file.write_bytes(content)
    assert read_record(file) == {"size": 10}
    for place in range(len(content)):
        for damaged in (content[:place], content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]):
            file.write_bytes(damaged)
            assert read_record(file) is None
