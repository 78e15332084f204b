"""A chat goes on when the context or the KV cache is full."""

import json
import re

import pytest

import relume
from relume.cli.chat import keyboard
from relume.engine.engine import Engine

QUESTIONS = [f"Question {number}" for number in range(1, 13)]


@pytest.fixture
def chat(relume_command, tiny_llama):
    def run(lines, *options):
        options = ("--system", "Be brief.", "--threads", 1, *options)
        return relume_command("chat", tiny_llama, *options, stdin="\n".join(lines).encode())

    return run


@pytest.fixture(params=["context", "KV cache", "shrunken KV cache"])
def limit(request, monkeypatch):
    """The options that leave room for 192 tokens."""
    if request.param == "context":
        return "--max-context", 192
    small = relume.SchedulerConfig(num_kv_blocks=6, enable_prefix_caching=True)
    monkeypatch.setattr("relume.runtime.properties.default_scheduler_config", small.copy)
    if request.param.startswith("shrunken"):  # it shows only when a request fails
        monkeypatch.setattr(Engine, "could_hold", lambda engine, tokens: True)
    return ()


def test_the_model_sees_just_what_the_warning_says(chat, limit, tiny_llama, tmp_path):
    done = chat([*QUESTIONS, f"/save {tmp_path / 'all'}"], "--max-new-tokens", 4, *limit)
    system, *saved = json.loads((tmp_path / "all").read_bytes())["messages"]
    assert done.status == 0 and [message["content"] for message in saved[::2]] == QUESTIONS
    assert re.search(rf'{"context" if limit else "KV cache"} of \d+ tokens .* turns 1 \("Question 1"\) to', done.err)
    dropped = int(re.findall(r'(\d+) \("Question \1"\)\. It still sees the system message', done.err)[-1])
    assert dropped < len(QUESTIONS) - 1
    expected = relume.LLMPipeline(tiny_llama, threads=1).generate([system, *saved[2 * dropped : -1]], max_new_tokens=4)
    assert saved[-1]["content"] == str(expected)
    assert f"prompt: {expected.perf_metrics.get_num_input_tokens()} tokens" in done.err.splitlines()[-2]


def test_an_answer_that_fills_the_room_is_kept_and_the_chat_goes_on(chat, limit):
    done = chat(["One", "Two"], "--regex", "[XY]{9000}", *limit)
    assert done.status == 0 and re.fullmatch(r"([XY]{50,}\n){2}", done.out)
    assert done.err.count("tokens is full") == 2 and 'drops turn 1 ("One")' in done.err


def test_a_message_that_is_too_long_alone_drops_nothing(chat, limit, monkeypatch):
    monkeypatch.setattr(keyboard, "is_terminal", lambda stream: True)
    done = chat(["One", "long " * 150, "long " * 90_000, "Two"], "--max-new-tokens", 4, *limit)
    assert len(re.findall("too long for the .*, even alone", done.err)) == 2
    prompts = re.compile(r"prompt: \d+")
    assert prompts.findall(done.err) == prompts.findall(chat(["One", "Two"], "--max-new-tokens", 4, *limit).err)


def test_undo_brings_back_what_its_turn_dropped(chat):
    done = chat(["One", "Two", "x" * 135, "/undo", "/undo", "Two"], "--max-new-tokens", 4, "--max-context", 192)
    _, second, _, again = re.findall(r"prompt: \d+", done.err)
    assert 'turns 1 ("One") to 2 ("Two")' in done.err and second == again
