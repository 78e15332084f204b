"""Large schemas through the server."""

import json
import os

import openai
import pytest

from relume.sampling.structure import limits, trial
from tests.support.server import make_tokenizer, scripted


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted(make_tokenizer(tmp_path_factory.mktemp("grammars"))) as running:
        running.actor.learn("null")
        yield running


def ask(server, schema):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    return json.loads(server.chat(response_format=response_format, temperature=0).choices[0].message.content)


def optional(count):
    return {"properties": {f"p{number}": True for number in range(count)}}


def test_a_long_chain_of_references_is_answered(server):
    links = [{"items": {"$ref": f"#/$defs/{number + 1}"}, "type": ["array", "null"]} for number in range(1500)]
    assert ask(server, {"$ref": "#/$defs/0", "$defs": dict(enumerate([*links, True]))}) is None


def test_too_many_properties_are_refused(server):
    with pytest.raises(
        openai.BadRequestError, match=r"the schema cannot be used: .*8,000 optional properties, but the limit is 2,400"
    ):
        ask(server, optional(8000))


def test_a_refusal_names_what_the_client_gave(server):
    with pytest.raises(openai.BadRequestError, match="the schema cannot be used"):
        server.complete(extra_body={"json_schema": {"type": "string", "pattern": "("}})
    with pytest.raises(openai.BadRequestError, match="the grammar cannot be used"):
        server.complete(extra_body={"grammar": "root ::= missing"})


def test_a_slow_schema_whose_turn_does_not_come_may_be_sent_again(server, monkeypatch):
    monkeypatch.setattr(limits, "WAIT_SECONDS", 0)
    monkeypatch.setattr(limits, "QUICK_SECONDS", 0.001)
    with trial._lanes(os.getpid())[1], pytest.raises(openai.RateLimitError, match="try again"):
        ask(server, optional(1000))
    assert ask(server, optional(1000)) is None
