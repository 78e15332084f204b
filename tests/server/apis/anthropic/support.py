"""Anthropic's client, and a model that thinks and calls tools as Qwen3 does."""

import json

from anthropic import Anthropic

from tests.support.apis import MARKERS, TEMPLATE, hosting_actor
from tests.support.server import HELLO, Actor, make_tokenizer

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks outside.", "input_schema": CITY}
TIME = {"name": "time", "input_schema": {"type": "object", "properties": {}}}
ASK = {"model": "claude-sonnet-4-6", "max_tokens": 300, "messages": HELLO}


def acting(folder, template=TEMPLATE):
    """A scripted server with a key."""
    return hosting_actor(Actor(make_tokenizer(folder, template, MARKERS)), "sesame")


def call_of(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def client_of(server, strict=True, **options):
    """Strict: every response must validate against the client's own types."""
    options = options or {"api_key": server.api_key or "none"}
    return Anthropic(base_url=server.url, max_retries=0, timeout=60, _strict_response_validation=strict, **options)


def prompt_of(server):
    return server.core.tokenizer.decode(server.actor.prompt, skip_special_tokens=False)


def gist(message):
    return [
        (block.name, block.input) if block.type == "tool_use" else (block.type, getattr(block, block.type))
        for block in message.content
    ]


def answer(server, line, **fields):
    """The message, which must be the same whole and through the stream helper."""
    server.actor.learn(line)
    client, fields = client_of(server), ASK | {"extra_body": {"temperature": 0}} | fields
    whole = client.messages.create(**fields)
    with client.messages.stream(**fields) as stream:
        text, streamed = "".join(stream.text_stream), stream.get_final_message()
    views = [
        (gist(each), each.stop_reason, each.stop_sequence, each.usage.output_tokens, signatures(each))
        for each in (whole, streamed)
    ]
    assert views[0] == views[1]
    assert text == "".join(block.text for block in whole.content if block.type == "text")
    return streamed


def signatures(message):
    return [block.signature for block in message.content if block.type == "thinking"]


def ignored_in(server, **fields):
    server.actor.learn("")
    response = client_of(server).messages.with_raw_response.create(**ASK | fields)
    return set(filter(None, response.headers.get("x-relume-ignored", "").split(", ")))


def events_in(text):
    """Each event's name must be its type."""
    events = []
    for chunk in text.removesuffix("\n\n").split("\n\n"):
        name, data = chunk.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == "event: " + events[-1]["type"]
    return events
