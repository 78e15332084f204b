"""The commands keep long prompts on disk, and `relume cache` tends them."""

import os
import re
import signal
import subprocess
import sys

import pytest

from relume.runtime.core import Core
from relume.runtime.properties import read_properties
from tests.support.accelerators import DEVICE
from tests.support.loading import entry_folders, flip_byte
from tests.support.prompt_cache import ask_once, block_files, prompt_of
from tests.support.server import hosting, serving

pytestmark = pytest.mark.skipif(DEVICE != "CPU", reason="only the CPU back end is exact")

TEXT = "Hm? " * 120
# The command, with a writer that starts only once standard input is closed.
WITH_A_SLOW_DISK = """
import sys
from relume.cli.main import main
from relume.engine.cache.disk.writer import Writer

plain = Writer._run
Writer._run = lambda writer: (sys.stdin.read(), plain(writer))
sys.exit(main())
"""


@pytest.fixture
def cache(tiny_llama, private_cache_dir):
    ask_once(tiny_llama, private_cache_dir, prompt_of(330))
    return private_cache_dir


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_second_run_finds_the_prompt(relume_command, tiny_llama, command):
    def run(*flags):
        options = "--max-new-tokens", 5, "--temperature", 0, *flags
        done = relume_command(command, tiny_llama, *options, stdin=TEXT.encode())
        assert done.status == 0
        return done.out, int(found[1]) if (found := re.search(r"(\d+) cached", done.err)) else 0

    (answer, cold), (again, cached) = run(), run()
    assert (again, cold) == (answer, 0) and cached >= 256
    assert run("--no-prompt-cache") == (answer, 0)


@pytest.mark.parametrize("flag", ["--no-prompt-cache", "--no-cache"])
def test_it_can_be_turned_off(relume_command, tiny_llama, private_cache_dir, flag):
    assert relume_command("generate", tiny_llama, TEXT, "--max-new-tokens", 1, flag).status == 0
    assert not list(private_cache_dir.glob("relume-prompts-*"))


def test_sigterm_waits_for_the_writer(tiny_llama, private_cache_dir):
    command = [sys.executable, "-c", WITH_A_SLOW_DISK, "generate", tiny_llama, TEXT, "--max-new-tokens", "2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if line.startswith(b"load:"))
        process.terminate()
        assert not block_files(private_cache_dir)
        process.stdin.close()
        assert process.wait(60) in (-signal.SIGTERM, 0)  # the answer was complete
    assert len(block_files(private_cache_dir)) >= 8


def test_a_servers_usage_counts_what_the_last_one_left(tiny_llama, tmp_path):
    request = {"prompt": prompt_of(330), "max_tokens": 5, "temperature": 0, "logprobs": 2}
    with serving(tiny_llama, "--cache-dir", tmp_path) as server:
        cold = server.complete(**request)
    with hosting(
        Core.load(tiny_llama, read_properties((), (), {"cache_dir": tmp_path, "prompt_cache": True}))
    ) as server:
        alone, warm = server.complete(**request, extra_body={"cache_prompt": False}), server.complete(**request)
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (cold, alone, warm)] == [0, 0, 320]
    assert warm.choices == cold.choices


def test_list_shows_them_by_model(relume_command, cache):
    *_, heading, row, total = relume_command("cache", "list").out.splitlines()
    assert heading.startswith("PROMPTS") and row.endswith("tiny-llama") and " of prompts in " in total


def test_verify_removes_a_damaged_block(relume_command, cache):
    assert relume_command("cache", "verify").status == 0
    damaged, *sound = block_files(cache)
    flip_byte(damaged)
    done = relume_command("cache", "verify")
    assert done.status == 1 and "1 block damaged" in done.out
    assert block_files(cache) == sound


def test_prune_keeps_the_newest_and_removes_what_a_dead_writer_left(relume_command, cache):
    files = block_files(cache)
    (left := files[0].with_name("0123.new")).write_bytes(b"half")
    os.utime(left, (1000, 1000))
    assert relume_command("cache", "prune").status == 0
    assert block_files(cache) == files and not left.exists()
    assert relume_command("cache", "prune", "--prompt-cache-limit", 4 * files[0].stat().st_size).status == 0
    assert block_files(cache) == files[:4]
    assert relume_command("cache", "prune", "--prompt-cache-limit", 0).status == 0
    assert not files[0].parent.exists() and entry_folders(cache)


def test_another_releases_are_listed_and_pruned_but_not_read(relume_command, cache):
    folder = block_files(cache)[0].parent
    folder.rename(folder.with_name(folder.name.replace("v1-", "v2-")))
    flip_byte(block_files(cache)[0])
    assert "(another release)" in relume_command("cache", "list").out
    assert relume_command("cache", "verify").status == 0
    assert relume_command("cache", "prune", "--all").status == 0
    assert not block_files(cache)
