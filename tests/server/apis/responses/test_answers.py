"""Answers as the `openai` client reads them. It validates each response and event against its own types."""

import base64
import io
import threading
from contextlib import closing
from itertools import groupby, islice
from typing import Literal

import openai
import pytest
from PIL import Image
from pydantic import BaseModel

from relume.server import limits
from tests.support.agents import ANSWER_TOKENS, SYSTEM_PROMPT, check_that_later_turns_compute_only_new_tokens
from tests.support.responses import PATH, WEATHER, call, events_in, ignored_by, prompt_of, respond
from tests.support.server import hosting
from tests.support.tiny_vlms import tiny_vlm
from tests.support.vlm_reference import load_core

ALL_KINDS = "<think>Hmm, well.</think>Café first." + call("weather", city="Oslo") + call("run", input="ls\n")
TOOLS = [WEATHER, {"type": "custom", "name": "run"}]


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in response.output]


def test_text_is_that_of_chat_completions(server):
    chat = server.chat(
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}], seed=3, max_tokens=9
    )
    response = server.client.responses.create(
        model="any", instructions="Be brief.", input="Hi", max_output_tokens=9, extra_body={"seed": 3}
    )
    assert response.output_text == chat.choices[0].message.content != ""
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (chat.usage.prompt_tokens, chat.usage.completion_tokens)


def test_a_stream_has_every_event_and_builds_the_whole_answer(agent):
    whole = respond(agent, ALL_KINDS, tools=TOOLS)
    events = list(respond(agent, ALL_KINDS, tools=TOOLS, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    assert [name.removeprefix("response.") for name, _ in groupby(event.type for event in events)] == [
        *("created", "in_progress"),
        *item("content_part.added", "reasoning_text.delta", "reasoning_text.done", "content_part.done"),
        *item("content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        *item("custom_tool_call_input.delta", "custom_tool_call_input.done"),
        "completed",
    ]
    final = events[-1].response
    assert without_ids(final) == without_ids(whole) and final.status == whole.status == "completed"
    assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
    for index, text in enumerate(["Hmm, well.", "Café first.", '{"city": "Oslo"}', "ls\n"]):
        deltas = [event for event in events if event.type.endswith(".delta") and event.output_index == index]
        assert "".join(event.delta for event in deltas) == text
        assert {event.item_id for event in deltas} == {final.output[index].id}
    thought = len(agent.core.tokenizer.encode_ids("Hmm, well."))
    assert final.usage.output_tokens_details.reasoning_tokens == whole.usage.output_tokens_details.reasoning_tokens
    assert final.usage.output_tokens_details.reasoning_tokens == thought


def test_a_tool_round_with_the_stream_helper(agent):
    class Weather(BaseModel):
        city: Literal["Oslo"]

    fields = {"model": "any", "tools": [openai.pydantic_function_tool(Weather)]}
    items, said = [{"role": "user", "content": "Wet?"}], "<think>Look.</think>Wait." + call("Weather", city="Oslo")
    agent.actor.learn(said)
    with agent.client.responses.stream(input=items, **fields) as stream:
        output = stream.get_final_response().output
    assert output[-1].parsed_arguments == Weather(city="Oslo")
    first = prompt_of(agent)
    items += [*output, {"type": "function_call_output", "call_id": output[-1].call_id, "output": "Rain"}]
    agent.actor.learn("It rains.")
    with agent.client.responses.stream(input=items, **fields) as stream:
        assert [event.snapshot for event in stream if event.type == "response.output_text.delta"][-1] == "It rains."
    assert prompt_of(agent) == f"{first}{said}<|im_end|>\n<|im_start|>tool\nRain<|im_end|>\n<|im_start|>assistant\n"


def test_parse_gets_the_schema_whatever_the_model_wants(agent):
    class Verdict(BaseModel):
        wet: Literal["very"]

    agent.actor.learn("I would rather not.")
    response = agent.client.responses.parse(model="any", input="Wet?", text_format=Verdict, temperature=0)
    assert response.output_parsed == Verdict(wet="very")
    assert respond(agent, "No.", text={"format": {"type": "json_object"}}, temperature=0).output_text == "{}"


@pytest.mark.parametrize(("line", "kind"), [("One, two, three", "message"), ("<think>One, two, three", "reasoning")])
def test_an_answer_that_is_cut_short_is_incomplete(agent, line, kind):
    last = list(respond(agent, line, max_output_tokens=3, stream=True))[-1]
    assert last.type == "response.incomplete"
    for response in (last.response, respond(agent, line, max_output_tokens=3)):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert [(item.type, item.status) for item in response.output] == [(kind, "incomplete")]


def test_an_empty_answer_is_a_message(agent):
    assert [item.content[0].text for item in respond(agent, "").output] == [""]
    assert [item.type for item in respond(agent, "<think>No.</think>").output] == ["reasoning", "message"]


def test_tool_choice(agent):
    clock = {"type": "function", "name": "time", "parameters": {"type": "object", "additionalProperties": False}}
    tools = [WEATHER, {"type": "namespace", "name": "home", "description": "", "tools": [clock]}]
    fields = {"tools": tools, "temperature": 0, "parallel_tool_calls": False}
    named = {"type": "function", "name": "time"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named, {"type": "web_search"}]}):
        [item] = respond(agent, call("weather", city="Oslo"), tool_choice=choice, **fields).output
        assert (item.namespace, item.name, item.arguments) == ("home", "time", "{}")
    assert [item.type for item in respond(agent, call("home__time"), tool_choice="none", **fields).output] == [
        "message"
    ]
    assert len(respond(agent, call("weather", city="Oslo") * 2, **fields).output) == 1


def test_what_has_no_effect_is_named(agent):
    assert ignored_by(agent, reasoning={"effort": "none"}, metadata={"a": "b"}, user="me") == set()
    assert prompt_of(agent).endswith("<think></think>")
    fields = {"reasoning": {"effort": "high", "summary": "auto"}, "text": {"verbosity": "low"}, "truncation": "auto"}
    names = ignored_by(agent, tools=[{"type": "web_search", "filters": {}}], **fields)
    assert names == {"reasoning.effort", "reasoning.summary", "text.verbosity", "truncation", "tools[].web_search"}


def test_an_effort_and_the_templates_variables_meet_as_in_a_chat(agent):
    for effort, wanted, loser in [
        ("high", False, "reasoning.effort"),
        ("none", True, "chat_template_kwargs.enable_thinking"),
    ]:
        fields = {"reasoning": {"effort": effort}, "extra_body": {"chat_template_kwargs": {"enable_thinking": wanted}}}
        assert ignored_by(agent, **fields) == {loser}
        assert prompt_of(agent).endswith("<think></think>")


def test_a_call_that_is_held_back_is_kept_alive_with_events_and_a_failure_ends_the_stream(agent, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.02)
    monkeypatch.setattr(agent.actor, "before_pass", lambda: threading.Event().wait(0.005))
    agent.actor.learn(call("weather", city="la " * 1000))
    with closing(agent.send(PATH, {"input": "Hi", "tools": [WEATHER], "stream": True})) as connection:
        events = events_in(connection.getresponse())
        first = list(islice(events, 4))
        assert [event["type"] for event in first] == ["response.created", *["response.in_progress"] * 3]
        monkeypatch.setattr("relume.server.apis.responses.writer.Writer._read", lambda *_: 1 / 0)
        rest = list(events)
    assert [event["sequence_number"] for event in first + rest] == list(range(len(first + rest)))
    assert [event["type"] for event in rest[-2:]] == ["error", "response.failed"]
    failed = openai.types.responses.ResponseFailedEvent.model_validate(rest[-1]).response
    assert (failed.id, failed.status, failed.error.code) == (first[0]["response"]["id"], "failed", "server_error")
    assert agent.call(f"{PATH}/{failed.id}")[0] == 404


def test_a_refusal_after_the_headers_reaches_the_client_and_codex(agent, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.02)
    lease, may_go_on = agent.service.catalog.lease, threading.Semaphore(0)
    monkeypatch.setattr(agent.service.catalog, "lease", lambda *given: may_go_on.acquire(timeout=60) and lease(*given))
    with agent.client.responses.stream(model="any", input="la " * 5000) as stream:
        may_go_on.release()
        with pytest.raises(openai.APIError, match="context"):
            stream.until_done()
    with closing(agent.send(PATH, {"input": "la " * 5000, "stream": True})) as connection:
        response = connection.getresponse()
        may_go_on.release()
        assert list(events_in(response))[-1]["response"]["error"]["code"] == "context_length_exceeded"


def test_pictures_from_the_user_from_a_tool_and_from_the_store(tmp_path):
    def url(color):
        Image.new("RGB", (40, 30), color).save(file := io.BytesIO(), "PNG")
        return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()

    def shown(color):
        return [{"type": "input_image", "image_url": url(color), "detail": "auto"}]

    with hosting(load_core(tiny_vlm("idefics3").save(tmp_path))) as server:

        def ask(items, **fields):
            return server.client.responses.create(
                model="any", input=items, max_output_tokens=8, temperature=0, **fields
            )

        red, blue = (ask([{"role": "user", "content": shown(color)}]) for color in ("red", "blue"))
        part = {"type": "image_url", "image_url": {"url": url("red")}}
        chat = server.chat([{"role": "user", "content": [part]}], max_tokens=8, temperature=0)
        assert chat.choices[0].message.content == red.output_text != blue.output_text

        look = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}

        def saw(color):
            return [look, {"type": "function_call_output", "call_id": "a", "output": shown(color)}]

        chained = ask(saw("blue"), previous_response_id=red.id)
        spelt_out = ask([{"role": "user", "content": shown("red")}, *red.output, *saw("blue")])
        assert (chained.output_text, chained.usage.input_tokens) == (
            spelt_out.output_text,
            spelt_out.usage.input_tokens,
        )
        assert chained.output_text != ask(saw("red"), previous_response_id=red.id).output_text


def test_an_agents_tenth_turn_computes_only_its_new_tokens(tmp_path):
    """Turns by `previous_response_id` alternate with those that send everything."""
    items, responses = [], []

    def take_turn(server, question):
        items.append({"role": "user", "content": question})
        past = {"previous_response_id": responses[-1].id, "input": question} if len(responses) % 2 else {"input": items}
        fields = {"model": "any", "instructions": SYSTEM_PROMPT, "max_output_tokens": ANSWER_TOKENS, "temperature": 0}
        responses.append(response := server.client.responses.create(**fields, **past))
        items.extend(response.output)
        return response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens

    check_that_later_turns_compute_only_new_tokens(tmp_path, take_turn)
