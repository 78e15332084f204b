"""What the anthropic client gets from a model that says what a test wants unless a grammar stops it."""

import threading
from typing import Literal

import pytest
from anthropic import APIStatusError, beta_tool
from pydantic import BaseModel

from relume.server import limits
from tests.server.apis.anthropic.support import (
    ASK,
    TIME,
    WEATHER,
    acting,
    answer,
    call_of,
    client_of,
    events_in,
    gist,
    ignored_in,
    prompt_of,
)
from tests.support.server import HELLO
from tests.support.templates import template
from tests.support.tiny_tokenizer import CHAT_TEMPLATE

OSLO = ("weather", {"city": "Oslo"})
THOUGHTFUL = "<think>Café?</think>Yes."


def test_an_answer_and_its_usage(server):
    message = answer(server, "Hello, 日本語!", system="Be brief. " * 20)
    assert (gist(message), message.stop_reason) == ([("text", "Hello, 日本語!")], "end_turn")
    assert message.model == server.core.name
    usage = message.usage  # of the second request
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, len(server.actor.prompt) - 1)
    assert usage.output_tokens == len(server.core.tokenizer.encode_ids("Hello, 日本語!")) + 1
    assert gist(answer(server, "")) == []


def test_each_way_to_stop(server):
    message = answer(server, "One, two, three.", stop_sequences=["three", "wo,"])
    assert (gist(message), message.stop_reason, message.stop_sequence) == ([("text", "One, t")], "stop_sequence", "wo,")
    message = answer(server, "One, two", stop_sequences=["two!"])
    assert (gist(message), message.stop_reason, message.stop_sequence) == ([("text", "One, two")], "end_turn", None)
    for limit in (0, 2):  # 0 only fills the cache
        message = answer(server, "One, two, three.", max_tokens=limit)
        assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", limit)
        assert bool(message.content) == bool(limit)


def test_a_full_context_is_told_from_max_tokens(server):
    server.actor.learn("")
    room = server.core.context_length - client_of(server).messages.create(**ASK).usage.input_tokens
    message = answer(server, "z" * 100, system="z" * (room - 50), max_tokens=64_000)
    assert message.stop_reason == "model_context_window_exceeded"
    assert len(server.actor.prompt) + message.usage.output_tokens == server.core.context_length


def test_a_tool_round(server):
    asked = answer(server, "I will look.\n" + call_of("weather", city="Oslo") + call_of("time"), tools=[WEATHER, TIME])
    assert (gist(asked), asked.stop_reason) == ([("text", "I will look."), OSLO, ("time", {})], "tool_use")
    results = [
        {"type": "tool_result", "tool_use_id": asked.content[1].id, "content": [{"type": "text", "text": "Rain"}]},
        {"type": "tool_result", "tool_use_id": asked.content[2].id, "content": "No clock", "is_error": True},
        {"type": "text", "text": "Well?"},
    ]
    messages = [*HELLO, {"role": "assistant", "content": asked.content}, {"role": "user", "content": results}]
    assert gist(answer(server, "Wet.", messages=messages, tools=[WEATHER, TIME])) == [("text", "Wet.")]
    assert "Looks outside." in prompt_of(server)
    assert (
        f"I will look.{call_of('weather', city='Oslo')}{call_of('time')}<|im_end|>\n<|im_start|>tool\nRain<|im_end|>\n"
        "<|im_start|>tool\nThe tool failed:\nNo clock<|im_end|>\n<|im_start|>user\nWell?<|im_end|>"
    ) in prompt_of(server)


def test_the_clients_tool_runner(server):
    @beta_tool
    def weather(city: str) -> str:
        """Looks outside."""
        server.actor.learn("Wet.")
        return f"Rain in {city}"

    server.actor.learn(call_of("weather", city="Oslo"))
    assert gist(client_of(server).beta.messages.tool_runner(**ASK, tools=[weather]).until_done()) == [("text", "Wet.")]
    assert "Rain in Oslo" in prompt_of(server)


def test_tool_choice(server):
    def calls(line, tools=(WEATHER, TIME), **choice):
        return gist(answer(server, line, tools=tools, tool_choice=choice))

    assert calls("I would rather not.", [WEATHER], type="any") == [OSLO]
    assert calls(call_of("time"), type="tool", name="weather") == [OSLO]
    assert calls(call_of("time") + "\n" + call_of("time"), type="auto", disable_parallel_tool_use=True) == [
        ("time", {})
    ]
    assert calls(call_of("weather", city="Rome"), type="auto") == [("weather", {"city": "Rome"})]
    assert calls(call_of("weather", city="Rome"), [WEATHER | {"strict": True}], type="auto") == [OSLO]
    assert calls("No.", type="none") == [("text", "No.")]
    assert "weather" not in prompt_of(server)


def test_a_number_that_no_float_holds_does_not_fail_the_answer(server):
    assert "1e999" in str(gist(answer(server, call_of("time", at=1).replace("1", "1e999"), tools=[TIME])))


def test_parse_gets_an_answer_that_fits_its_type(server):
    class Verdict(BaseModel):
        ok: Literal["yes"]
        count: int

    server.actor.learn('{"ok": "yes", "count": 12} Anything else?')
    client = client_of(server)
    assert client.messages.parse(**ASK, output_format=Verdict).parsed_output == Verdict(ok="yes", count=12)
    with client.messages.stream(**ASK, output_format=Verdict) as stream:
        assert stream.get_final_message().parsed_output == Verdict(ok="yes", count=12)
    asked = {"type": "json_schema", "schema": {"const": [1]}}
    assert gist(answer(server, "No.", extra_body={"output_format": asked})) == [("text", "[1]")]


@pytest.mark.parametrize(
    "thinking, shown",
    [
        ({"type": "enabled", "budget_tokens": 1024}, "Café?"),
        ({"type": "adaptive"}, "Café?"),
        ({"type": "adaptive", "display": "omitted"}, ""),
    ],
)
def test_a_thought_goes_out_and_comes_back(server, thinking, shown):
    message = answer(server, THOUGHTFUL, thinking=thinking)
    assert gist(message) == [("thinking", shown), ("text", "Yes.")]
    assert prompt_of(server).endswith("assistant\n")
    answer(server, "", messages=[*HELLO, {"role": "assistant", "content": message.content}, *HELLO], thinking=thinking)
    assert THOUGHTFUL in prompt_of(server)


def test_thinking_is_off_unless_it_is_asked_for(server):
    for fields in ({}, {"thinking": {"type": "disabled"}}):
        assert gist(answer(server, THOUGHTFUL, **fields)) == [("text", "Yes.")]
        assert prompt_of(server).endswith("<think></think>")
        assert ignored_in(server, **fields) == set()


def test_what_a_template_cannot_be_asked_for_is_named(server, tmp_path):
    fields = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "output_config": {"effort": "max"}}
    assert ignored_in(server, **fields) == {"thinking.budget_tokens", "output_config.effort"}
    assert ignored_in(server, thinking={"type": "adaptive", "display": "titles"}) == {"thinking.display"}
    with acting(tmp_path, "Effort: {{ reasoning_effort }}. " + CHAT_TEMPLATE) as other:
        assert ignored_in(other, **fields) == {"thinking", "thinking.budget_tokens"}
        assert prompt_of(other).startswith("Effort: high.")


def test_gpt_oss_thinks_little_since_it_cannot_stop(tmp_path):
    with acting(tmp_path, template("openai-gpt-oss-120b")) as server:
        assert ignored_in(server, thinking={"type": "disabled"}) == {"thinking"}
        assert "Reasoning: low" in prompt_of(server)


def test_a_stream_pings_while_it_waits_and_ends_with_an_error_if_it_fails(server, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.02)
    server.actor.learn("Hello there")
    monkeypatch.setattr(server.actor, "before_pass", (go := threading.Event()).wait)
    try:
        connection = server.send("/v1/messages", ASK | {"stream": True})
        response = connection.getresponse()
    finally:
        go.set()
    kinds = [each["type"] for each in events_in(response.read().decode())]
    connection.close()
    order = "ping message_start content_block_start content_block_delta content_block_stop message_delta message_stop"
    assert list(dict.fromkeys(kinds)) == order.split()

    go.clear()
    try:
        with client_of(server).messages.stream(**ASK) as stream:
            monkeypatch.setattr("relume.server.apis.anthropic.writer.MessageWriter.events", lambda *given: 1 / 0)
            go.set()
            with pytest.raises(APIStatusError, match="api_error"):
                stream.until_done()
    finally:
        go.set()


def test_the_client_lists_models(server):
    client = client_of(server, strict=False)  # `capabilities` is a list of names here
    (model,) = client.models.list()
    assert (model.id, model.display_name, model.type) == (server.core.name, server.core.name, "model")
    assert (model.max_input_tokens, model.created_at.year) == (server.core.context_length, 1970)
    assert client.models.retrieve(model.id).id == model.id
