"""What must hold alike in all four APIs."""

import json
import re
import threading
from contextlib import closing
from dataclasses import replace
from itertools import count

import pytest

from relume.server import limits
from relume.server.apis.ollama.messages import read_messages
from relume.server.apis.ollama.schemas import ChatRequest
from relume.server.generation import Generation, GenerationResponse, Usage
from relume.types.results import GenerationOutput
from tests.support.apis import APIS, CALL, Answer, Anthropic, Ollama, acting
from tests.support.server import HELLO, until
from tests.support.work import assert_linear

OPEN_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "'
each_api = pytest.mark.parametrize("api", APIS, ids=lambda api: api.path)
whole_and_streamed = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with acting(tmp_path_factory.mktemp("apis"), "sesame") as server:
        yield server


@pytest.fixture
def stage(running):
    yield running
    running.actor.before_pass = lambda: None
    running.until_idle()


def test_every_route_of_an_api_needs_the_key(stage):
    assert len(stage.service.routes) > 25
    for route in stage.service.routes:
        with closing(stage.send("/health")) as connection:
            connection.getresponse().read()
            connection.request(route.method, re.sub("{.*}", "x", route.path), headers={"x-api-key": "sesam"})
            assert connection.getresponse().status == 401, route.path


@each_api
@whole_and_streamed
def test_an_answer_has_the_same_parts(stage, api, stream):
    for line, options, right in [
        ("é😀日本\u2028.", {}, Answer(text="é😀日本\u2028.", cut_short=False)),
        ("😀😀", {"tokens": 6}, Answer(text="😀\ufffd", cut_short=True)),
        ("", {}, Answer(cut_short=False)),
        ("<think>😀</think>So.", {"thinks": True}, Answer("😀", "So.", cut_short=False)),
        ("<think>😀😀", {"thinks": True, "tokens": 5}, Answer("😀", cut_short=True)),
        (f"So.{CALL}\n{CALL}", {"tools": True}, Answer("", "So.", [{"city": "Oslo"}] * 2, cut_short=False)),
        (OPEN_CALL, {"tools": True, "tokens": 1}, Answer(text="<tool_call>", cut_short=True)),
    ]:
        stage.actor.learn(line)
        assert replace(api.ask(stage, stream=stream, **options), tokens=()) == right


@whole_and_streamed
def test_a_chat_is_the_same_prompt_so_each_api_finds_it_cached(stage, stream):
    chat, counts = [{"role": "user", "content": f"{stream}: the quick brown fox. " * 8}], []
    for api in APIS:
        stage.actor.learn("Yes")
        counts.append(api.ask(stage, chat, stream=stream, tools=True).tokens)
    prompt, cached, generated = counts[-1]
    assert counts[1:] == [(prompt, cached, generated)] * 3 and counts[0][::2] == (prompt, generated)
    assert counts[0][1] < prompt - 32 <= cached < prompt


@each_api
@whole_and_streamed
def test_a_chat_over_the_context_is_refused_with_a_status(stage, api, stream):
    status, text = stage.exchange(api.path, api.body([{"role": "user", "content": "\1" * 4096}], stream, 9))
    assert status == 400 and re.search("41\\d\\d tokens.* 4096", api.read(text).error)


@each_api
def test_a_chat_far_over_the_context_is_refused_before_all_of_it_is_tokenised(stage, api):
    error = api.ask(stage, [{"role": "user", "content": "word " * 60_000}], stream=False).error
    assert "beginning alone" in error and error.startswith("prompt is too long") == isinstance(api, Anthropic)


@each_api
@whole_and_streamed
def test_an_answer_that_fails_midway_does_not_look_finished(stage, api, stream, monkeypatch):
    script = stage.actor.script

    def failing(tokens):
        if len(tokens) > len(stage.actor.prompt or tokens) + 2:
            assert not stream or seen.wait(60)
            raise RuntimeError("/private/path")
        return script(tokens)

    seen = threading.Event()
    stage.actor.learn("la " * 20)
    monkeypatch.setattr(stage.actor, "script", failing)
    with closing(stage.send(api.path, api.body(HELLO, stream, 99))) as connection:
        response = connection.getresponse()
        seen.set()
        answer = api.read(response.read().decode())
    assert response.status == (200 if stream else 500)
    assert answer.error == "the model failed to run; the server's log has the cause" and answer.cut_short is None


@each_api
@whole_and_streamed
def test_a_client_that_leaves_ends_its_answer(stage, api, stream):
    cancelled, passes = stage.metric("requests_total", outcome="cancelled"), len(stage.actor.batches)
    stage.actor.learn("la " * 1000)
    stage.actor.before_pass = lambda: threading.Event().wait(0.005)
    with closing(stage.send(api.path, api.body(HELLO, stream, 4000))):
        until(lambda: len(stage.actor.batches) > passes + 2)
    until(lambda: stage.metric("requests_total", outcome="cancelled") == cancelled + 1)


@each_api
@pytest.mark.parametrize("passes", [0, 5], ids=["before the first token", "while a call is held back"])
def test_a_silent_stream_is_kept_alive(stage, api, passes, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    numbers, held, release = count(), threading.Event(), threading.Event()
    stage.actor.learn(CALL)
    stage.actor.before_pass = lambda: next(numbers) < passes or held.set() or release.wait(60)
    with closing(stage.send(api.path, api.body(HELLO, True, 99, tools=True))) as connection:
        try:
            assert held.wait(60)
            response = connection.getresponse()
            early = b"".join(response.readline() for _ in range(12))  # more lines than any stream begins with
        finally:
            release.set()
        answer = api.read((early + response.read()).decode())
    assert (answer.text, answer.calls, answer.cut_short) == ("", [{"city": "Oslo"}], False)


@each_api
def test_the_work_on_an_unfinished_call_is_linear(stage, api, monkeypatch):
    def keep(response, preparation):
        generations.append(response._prepare(preparation))
        return {}

    def write(size):
        stage.exchange(api.path, api.body(HELLO, True, 9, tools=True))
        writer = generations.pop().writer
        for text in (OPEN_CALL, *["word "] * size):
            assert b"word" not in writer.events({0: GenerationOutput(text=text)}, Usage(1, 0, 1))

    generations: list[Generation] = []
    monkeypatch.setattr(GenerationResponse, "_submit", keep)
    assert_linear(write, "server", "answers", size=50)


@each_api
def test_a_call_holds_no_half_character_since_the_next_turn_would_be_refused(stage, api):
    stage.actor.learn(CALL.replace('"Oslo"', json.dumps("😀\ud83d")))
    assert api.ask(stage, stream=False, tools=True).calls == [{"city": "😀\ufffd"}]


@each_api
def test_a_schema_with_a_number_that_no_float_holds_is_refused(stage, api):
    body = json.dumps(api.body(HELLO, False, 9, tools=True)).replace('"object"', '"object", "default": 1e999')
    status, text = stage.exchange(api.path, body.encode())
    assert (status, api.read(text).error) == (400, "tools has a number that is too large for a float; make it smaller")


def test_ollamas_results_find_their_calls_in_linear_work():
    def link(size):
        calls = [{"function": {"name": name}} for name in ["f"] * size + ["g"] * size]
        results = [{"role": "tool", "tool_name": name} for name in ["g"] * size + ["h"] * size + [""] * size]
        body = ChatRequest.model_validate({"messages": [{"role": "assistant", "tool_calls": calls}, *results]})
        asking, *linked = read_messages(body.messages)
        ids = [call["id"] for call in asking["tool_calls"]]
        assert [each.get("tool_call_id") for each in linked] == ids[size:] + [None] * size + ids[:size]

    assert_linear(link, "server", size=20)


def test_ollamas_api_takes_a_developers_message_as_openais_does(stage):
    chat = [{"role": "developer", "content": "Be brief."}, *HELLO]
    stage.actor.learn("")
    assert Ollama().ask(stage, chat, stream=False).tokens[0] == APIS[0].ask(stage, chat, stream=False).tokens[0]
