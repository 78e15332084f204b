"""The prompt cache is bounded and private, and nothing that happens to it fails a request or changes an answer."""

import errno
import os
import shutil
import threading
from types import SimpleNamespace

import pytest

from relume import SchedulerConfig
from relume.engine.cache.disk.writer import Writer
from relume.loading.store.prompt_files import PromptFiles
from tests.support.accelerators import DEVICE
from tests.support.cases import build
from tests.support.fake_engine import add, finish
from tests.support.loading import flip_byte, load, warnings_in
from tests.support.prompt_cache import ask, ask_once, block_files, prompt_of, start

pytestmark = pytest.mark.skipif(DEVICE != "CPU", reason="only the CPU back end is exact")

PROMPT, SECOND, THIRD = (prompt_of(330, seed) for seed in range(3))  # ten full blocks each


@pytest.fixture
def cold(tiny_llama, tmp_path):
    """`PROMPT` is now in the cache in `tmp_path`."""
    return ask_once(tiny_llama, tmp_path, PROMPT)


@pytest.fixture
def slow_disk(monkeypatch):
    """A step has time to read one block."""
    monkeypatch.setattr("relume.engine.cache.disk.reading.perf_counter", lambda: float("inf"))
    clock = iter(range(0, 10**9, 1000))
    monkeypatch.setattr("relume.engine.cache.disk.prompt_cache.perf_counter", lambda: next(clock))


def few_blocks(count):
    return SchedulerConfig(num_kv_blocks=count, enable_prefix_caching=True)


def size_of(cache_dir):
    return sum(file.stat().st_size for file in block_files(cache_dir))


DAMAGES = {
    "flipped": lambda file, other: flip_byte(file),
    "cut off": lambda file, other: os.truncate(file, 1000),
    "zeros": lambda file, other: file.write_bytes(bytes(file.stat().st_size)),
    "removed": lambda file, other: file.unlink(),
    "half written": lambda file, other: file.rename(file.with_name("0123.new")),
    "another block": lambda file, other: shutil.copy(other, file),
    "a pipe": lambda file, other: (file.unlink(), os.mkfifo(file)),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_block_is_a_miss_and_is_mended(tiny_llama, tmp_path, cold, damage):
    files = block_files(tmp_path)
    damage(files[6], files[0])
    assert ask_once(tiny_llama, tmp_path, PROMPT) == cold._replace(cached=6 * 32)
    assert ask_once(tiny_llama, tmp_path, PROMPT) == cold._replace(cached=320)


def test_a_damaged_snapshot_leaves_an_earlier_one(tmp_path):
    model = build("qwen3_5_text").save(tmp_path / "model")
    cold = ask_once(model, tmp_path, PROMPT)
    files = block_files(tmp_path)
    flip_byte([file for file in files if file.stat().st_size != files[0].stat().st_size][-1])
    assert ask_once(model, tmp_path, PROMPT) == cold._replace(cached=256)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing_warns_once_and_still_serves(tiny_llama, tmp_path, cold, monkeypatch, caplog, code):
    def refuse(*arguments, **keywords):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("os.utime", refuse)  # the last thing that is done to a new file
    before, engine = set(tmp_path.glob("relume-prompts-*/*/*")), start(tiny_llama, tmp_path)
    assert [ask(engine, prompt).cached for prompt in (SECOND, THIRD)] == [0, 0]
    assert ask(engine, PROMPT) == cold._replace(cached=320)
    engine.close()
    assert set(tmp_path.glob("relume-prompts-*/*/*")) == before
    assert [os.strerror(code) in str(warning) for warning in warnings_in(caplog)] == [True]


def test_it_does_not_fill_the_disk(tiny_llama, tmp_path, monkeypatch, caplog):
    load(tiny_llama, tmp_path)
    monkeypatch.setattr("os.statvfs", lambda _: SimpleNamespace(f_frsize=1, f_blocks=10**12, f_bavail=10**9))
    ask_once(tiny_llama, tmp_path, PROMPT)
    assert not block_files(tmp_path) and "the disk is nearly full" in caplog.text


def test_prompts_give_way_to_a_model(tiny_llama, tiny_llama_gguf, tmp_path, monkeypatch):
    ask_once(tiny_llama, tmp_path, prompt_of(2000))
    held = size_of(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=held - size_of(tmp_path)))
    assert load(tiny_llama_gguf, tmp_path, quantize="q4_0").report.cache == "miss"
    assert 0 < size_of(tmp_path) < held


def test_the_least_recently_used_goes_first_and_its_tail_before_its_head(tiny_llama, tmp_path, cold):
    limit = int(2.6 * size_of(tmp_path))
    for prompt in (SECOND, PROMPT, THIRD):
        ask_once(tiny_llama, tmp_path, prompt, prompt_cache_limit=limit)
        assert size_of(tmp_path) <= limit
    first, second, third = (ask_once(tiny_llama, tmp_path, prompt).cached for prompt in (PROMPT, SECOND, THIRD))
    assert first == third == 320 and 0 < second <= 6 * 32


def test_a_prompt_over_the_limit_keeps_its_head(tiny_llama, tmp_path, cold, caplog):
    ask_once(tiny_llama, tmp_path, SECOND, prompt_cache_limit=size_of(tmp_path) // 2)
    assert "no room for all of a prompt" in caplog.text
    assert [ask_once(tiny_llama, tmp_path, prompt).cached for prompt in (SECOND, PROMPT)] == [160, 0]


def test_blocks_from_the_future_do_not_stay_for_ever(tiny_llama, tmp_path, cold):
    for file in block_files(tmp_path):
        os.utime(file, (2**33, 2**33))
    ask_once(tiny_llama, tmp_path, SECOND, prompt_cache_limit=size_of(tmp_path))
    assert ask_once(tiny_llama, tmp_path, SECOND).cached == 320


def test_it_is_private_under_any_umask(tiny_llama, tmp_path):
    former = os.umask(0)
    try:
        ask_once(tiny_llama, tmp_path, PROMPT)
    finally:
        os.umask(former)
    (folder,) = tmp_path.glob("relume-prompts-*")
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in (folder, *folder.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_it_writes_through_no_link(tiny_llama, tmp_path, caplog):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (tmp_path / f"relume-prompts-{os.geteuid()}").symlink_to(elsewhere)
    ask_once(tiny_llama, tmp_path, PROMPT)
    assert not list(elsewhere.iterdir()) and "not a folder of this user's" in caplog.text


def test_it_survives_its_folder_being_removed(tiny_llama, tmp_path, caplog):
    ask(engine := start(tiny_llama, tmp_path), PROMPT)
    engine._prompt_cache.finish_writing()
    shutil.rmtree(*tmp_path.glob("relume-prompts-*"))
    ask(engine, SECOND)
    engine.close()
    assert ask_once(tiny_llama, tmp_path, SECOND).cached == 320 and not warnings_in(caplog)


@pytest.mark.parametrize("stalled", [(Writer, "_store"), (PromptFiles, "write")], ids=["in the queue", "in the file"])
def test_a_block_that_is_reused_before_it_is_written_is_dropped(tiny_llama, tmp_path, monkeypatch, stalled):
    waiting, go_on, plain = threading.Event(), threading.Event(), getattr(*stalled)
    monkeypatch.setattr(*stalled, lambda *arguments: (waiting.set(), go_on.wait(30), plain(*arguments)))
    engine = start(tiny_llama, tmp_path, scheduler_config=few_blocks(11))
    cold = ask(engine, PROMPT)
    assert waiting.wait(30)
    ask(engine, SECOND, cache_salt="once")
    go_on.set()
    engine.close()
    assert not block_files(tmp_path)
    assert ask_once(tiny_llama, tmp_path, PROMPT) == cold


def test_a_step_that_fails_writes_nothing(tiny_llama, tmp_path, monkeypatch):
    engine = start(tiny_llama, tmp_path)
    add(engine, PROMPT)
    monkeypatch.setattr(engine._runner, "run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.step()
    engine.close()
    assert not block_files(tmp_path)


def test_streams_go_on_while_a_prompt_is_read(tiny_llama, tmp_path, cold, slow_disk):
    engine = start(tiny_llama, tmp_path)
    stream, long = add(engine, [9], max_new_tokens=30), add(engine, PROMPT, max_new_tokens=4)
    for step in range(1, 10):
        engine.step()
        assert (stream.stats.generated_tokens, long.stats.computed_tokens) == (step, 0)
    finish(engine)
    assert (long.stats.cached_tokens, long.results()[0].generated_ids) == (320, cold.tokens)
    engine.close()


def test_a_request_can_be_cancelled_while_it_is_read_for(tiny_llama, tmp_path, cold, slow_disk):
    engine = start(tiny_llama, tmp_path)
    request = add(engine, PROMPT)
    engine.step()
    request.cancel()
    assert finish(engine) <= 1
    assert ask(engine, PROMPT) == cold._replace(cached=320)
    engine.close()


def test_one_callers_queue_does_not_hold_up_anothers_reading(tiny_llama, tmp_path, cold):
    ask_once(tiny_llama, tmp_path, SECOND)
    engine = start(tiny_llama, tmp_path, scheduler_config=SchedulerConfig(enable_prefix_caching=True))
    queue = [
        add(engine, prompt, caller="batch") for prompt in (*(prompt_of(250, seed) for seed in range(3, 23)), SECOND)
    ]
    other = add(engine, PROMPT, max_new_tokens=1)
    while not other.done:
        engine.step()
    assert other.stats.cached_tokens == 320 and not queue[-1].stats.computed_tokens
    engine.close()


@pytest.mark.parametrize("blocks", [11, 14, 24])
def test_many_hits_in_little_memory(tiny_llama, tmp_path, slow_disk, blocks):
    prompts = [PROMPT, SECOND, THIRD]
    expected = [ask_once(tiny_llama, tmp_path, prompt).tokens for prompt in prompts]
    engine = start(tiny_llama, tmp_path, scheduler_config=few_blocks(blocks))
    requests = [add(engine, prompt, max_new_tokens=4) for prompt in prompts * 2]
    finish(engine)
    assert [request.results()[0].generated_ids for request in requests] == expected * 2
    assert requests[0].stats.cached_tokens == 320
    engine.close()


def test_engines_share_a_folder_that_is_too_small(tiny_llama, tmp_path, cold):
    """Each opens the lock for itself, as a process would."""
    prompts, limit = [PROMPT, SECOND, THIRD], 2 * size_of(tmp_path)
    expected = [ask_once(tiny_llama, tmp_path, prompt, prompt_cache=False).tokens for prompt in prompts]
    engines = [start(tiny_llama, tmp_path, prompt_cache_limit=limit, scheduler_config=few_blocks(12)) for _ in range(3)]
    for turn in range(6):
        for number, engine in enumerate(engines):
            which = (turn + number // 2) % 3
            assert ask(engine, prompts[which]).tokens == expected[which]
    for engine in engines:
        engine.close()
    assert size_of(tmp_path) <= limit + 2 * limit // 20  # the others may each have had a block under way
