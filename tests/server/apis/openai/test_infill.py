"""`suffix` on /v1/completions, and llama.cpp's /infill."""

import json

import pytest

from relume import SchedulerConfig
from relume.runtime.core import Core
from relume.runtime.properties import Properties
from tests.support.server import Actor, hosting, make_tokenizer

QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")
GAP = {"input_prefix": "def f():\n", "prompt": "    x", "input_suffix": "\nf()\n", "temperature": 0}
CODE = " = 1\n\n    y = 2\n  z = 3\n"
# The fields that llama.vim sends with each request, and the answer's that it reads.
EDITOR = {
    "id_slot": 0,
    "input_extra": [{"text": "import os\n" * 20, "time": [1, 2], "filename": "a.py"}],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
}
SHOWN = [f"timings/{stage}_{unit}" for stage in ("prompt", "predicted") for unit in ("n", "ms", "per_second")]


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    actor = Actor(make_tokenizer(tmp_path_factory.mktemp("coder"), added=QWEN))
    caching = SchedulerConfig(num_kv_blocks=64, enable_prefix_caching=True)
    with hosting(Core(actor, Properties(scheduler_config=caching, graph_cache_capacity=0))) as server:
        server.actor = actor
        yield server


def infill(server, line, **fields):
    server.actor.learn(line)
    status, answer = server.call("/infill", GAP | fields)
    assert status == 200, answer
    return answer


def test_a_suffix_and_an_answer_that_ends_at_the_next_file(coder):
    coder.actor.learn(" = 1<|file_sep|>more")
    choice = coder.complete("x", suffix="\ny", temperature=0).choices[0]
    assert (choice.text, choice.finish_reason) == (" = 1", "stop")
    assert coder.core.tokenizer.decode(coder.actor.prompt, False) == "<|fim_prefix|>x<|fim_suffix|>\ny<|fim_middle|>"
    for fields in ({"prompt": [1, 2]}, {"prompt": "x", "echo": True}):
        status, answer = coder.call("/v1/completions", fields | {"suffix": "y"})
        assert (status, answer["error"]["param"]) == (400, "suffix")


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({}, CODE, "eos"),
        ({"stop": ["y"]}, " = 1\n\n    ", "word"),
        ({"n_indent": 4}, " = 1\n\n    y = 2\n  ", "limit"),
        ({"n_indent": 2, "t_max_predict_ms": 600_000}, CODE, "eos"),
        ({"n_predict": 0}, "", "limit"),
    ],
)
def test_how_a_suggestion_ends_whole_and_streamed(coder, fields, content, stop_type):
    answer = infill(coder, CODE, **fields)
    assert (answer["content"], answer["stop_type"], answer["stop"]) == (content, stop_type, True)
    assert coder.core.tokenizer.decode(coder.actor.prompt) == "def f():\n    x\nf()\n"
    lines = infill(coder, CODE, stream=True, **fields).splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert "".join(event["content"] for event in events) == content
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    assert events[-1]["stop_type"] == stop_type


def test_when_time_is_up_the_line_is_finished(coder, monkeypatch):
    monkeypatch.setattr("relume.server.apis.openai.line_limits.perf_counter", iter(range(1, 1000)).__next__)
    assert infill(coder, CODE, t_max_predict_ms=250)["content"] == " = 1\n"


def test_llama_vim_has_its_snippets_read_ahead(coder):
    ahead = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "samplers": []}
    assert infill(coder, "", **EDITOR, **ahead, t_max_predict_ms=1, response_fields=[""]) == {}
    read, fields = len(coder.actor.prompt), ["content", "truncated", "tokens_cached", *SHOWN]
    options = {"n_predict": 128, "stop": [], "top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"]}
    answer = infill(coder, CODE, **EDITOR, **options, response_fields=fields)
    assert (list(answer), answer["content"]) == (fields, CODE)
    assert answer["timings/prompt_n"] < read / 2


def test_a_model_without_the_tokens_says_so(server):
    assert "insert" not in server.call("/v1/models")[1]["data"][0]["capabilities"]
    for path, body in (("/infill", GAP), ("/v1/completions", {"prompt": "x", "suffix": "y"})):
        status, answer = server.call(path, body)
        assert status == 400
        assert "no fill-in-the-middle tokens" in answer["error"]["message"]
