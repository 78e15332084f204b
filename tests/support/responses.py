"""A scripted model that thinks and calls tools, and ways to ask it through /v1/responses."""

import json
from contextlib import contextmanager

from tests.support.server import make_tokenizer, scripted

PATH = "/v1/responses"
# It shows all of a message, and writes a past answer just as the model did.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "description": "Looks outside.", "parameters": CITY}


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@contextmanager
def agent_server(folder):
    markers = "<tool_call>", "</tool_call>", "<think>", "</think>"
    with scripted(make_tokenizer(folder, TEMPLATE, markers), api_key="sesame") as server:
        yield server


def prompt_of(server):
    return server.core.tokenizer.decode_ids(server.actor.prompt, skip_special_tokens=False)


def respond(server, line, input="Hello", **fields):
    server.actor.learn(line)
    return server.client.responses.create(model="any", input=input, **fields)


def events_in(response):
    """Those of a raw stream, as they come."""
    name = None
    for line in response:
        if line.startswith(b"event: "):
            name = line.decode().split()[1]
        elif line.startswith(b"data: "):
            event = json.loads(line.removeprefix(b"data: "))
            assert event["type"] == name
            yield event


def ignored_by(server, **fields):
    server.actor.learn("")
    response = server.client.responses.with_raw_response.create(model="any", **{"input": "Hello", **fields})
    response.parse()
    return set(response.headers.get("x-relume-ignored", "").split(", ")) - {""}
