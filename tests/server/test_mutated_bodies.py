"""Valid bodies of every route with one or two values changed: each is answered or refused, and none is a fault.

RELUME_MUTATIONS sets how many are tried on each route.
"""

import json
import os
import random
from copy import deepcopy

import pytest

from tests.support.apis import CALL, acting

MUTATIONS = int(os.environ.get("RELUME_MUTATIONS", "25"))
OBJECT = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 9}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Looks outside.", "parameters": OBJECT}
SAMPLER = {"temperature": 0.5, "top_p": 0.9, "top_k": 5}
TEXT = {"type": "text", "text": "Hi"}
CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [TEXT]},
        {
            "role": "assistant",
            "content": "Wait.",
            "reasoning_content": "Hm.",
            "tool_calls": [{"id": "a", "type": "function", "function": {"name": "weather", "arguments": {"city": 1}}}],
        },
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "chat_template_kwargs": {"enable_thinking": False},
}
MESSAGES = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "Hi"}, "title": "A"}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": "relume1:SG0u"},
                {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [TEXT], "is_error": True}]},
        {"role": "system", "content": "Be brief."},
    ],
    "tools": [{"name": "weather", "input_schema": OBJECT, "strict": True}, {"type": "bash_20250124", "name": "bash"}],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 9, "display": "omitted"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": OBJECT}},
}
OLLAMA = {
    "stream": True,
    "format": OBJECT,
    "think": "low",
    "keep_alive": "5m",
    "logprobs": True,
    "top_logprobs": 2,
    "options": SAMPLER | {"num_predict": 3, "stop": ["x"], "seed": 1, "repeat_penalty": 1.1, "repeat_last_n": 4},
}
OPENAI = SAMPLER | {"stream": True, "max_tokens": 3, "stop": ["x"], "logit_bias": {"5": 1}, "n": 2, "seed": 1}
BODIES = {
    "/v1/chat/completions": CHAT | OPENAI | {"tool_choice": "required", "reasoning_effort": "low"},
    "/v1/completions": OPENAI | {"prompt": ["Hi", [5, 6]], "echo": True, "logprobs": 1, "json_schema": OBJECT},
    "/infill": SAMPLER
    | {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"filename": "c", "text": "d"}], "prompt": "e"}
    | {"n_predict": 3, "n_indent": 1, "t_max_predict_ms": 9, "response_fields": ["content"], "stream": True},
    "/tokenize": CHAT | {"add_generation_prompt": True},
    "/detokenize": {"tokens": [5, 6]},
    "/v1/responses": SAMPLER
    | {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city": "Oslo"}'},
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "namespace": "files", "input": "+"},
            {"type": "function_call_output", "call_id": "a", "output": "Rain"},
            {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "Done"}]},
        ],
        "tools": [
            {"type": "function", "strict": False} | FUNCTION,
            {"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]},
            {"type": "web_search"},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]},
        "text": {"format": {"type": "json_schema", "name": "place", "schema": OBJECT}},
        "reasoning": {"effort": "low"},
        "metadata": {"a": "b"},
        "max_output_tokens": 3,
        "stream": True,
        "store": True,
    },
    "/v1/messages": MESSAGES | SAMPLER | {"max_tokens": 3, "stream": True, "stop_sequences": ["x"]},
    "/v1/messages/count_tokens": MESSAGES,
    "/api/chat": OLLAMA | {"messages": [CHAT["messages"][0], *CHAT["messages"][2:]], "tools": CHAT["tools"]},
    "/api/generate": OLLAMA | {"prompt": "Hi", "system": "Be brief.", "context": [5, 6], "raw": False, "suffix": ""},
    "/api/show": {"model": "any", "verbose": True},
}
OVERFLOWING = "<a number that no float holds>"
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2**31, 2**63 - 1, 2**64, 10**400, 0.5, 1e-320, 1e308, OVERFLOWING),
    *("", " ", "\0", "é😀", "<|im_end|>", "<think>", "{{ 1 }}", "{", "1e999", "a" * 300, "assistant", "tool", "system"),
    *([], {}, [[]], [{}], [None], [""], {"": ""}, {"type": []}, {"$ref": "#"}, json.loads("[" * 150 + "]" * 150)),
]


def places_in(value):
    """Each list or object, with each of its keys."""
    if isinstance(value, list | dict):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield value, key
            yield from places_in(value[key])


def mutated(body, rng):
    body = json.loads(json.dumps(body))  # so that no two places share an object
    for _ in range(rng.choice([1, 1, 2])):
        if places := list(places_in(body)):
            (holder, key), (other, other_key) = rng.choices(places, k=2)
            if (chance := rng.random()) < 0.2:
                del holder[key]
            else:
                holder[key] = deepcopy(other[other_key] if chance < 0.35 else rng.choice(ODD_VALUES))
    return json.dumps(body).replace(f'"{OVERFLOWING}"', "1e999").encode()


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with acting(tmp_path_factory.mktemp("mutated")) as server:
        yield server


@pytest.mark.parametrize("path", BODIES)
def test_no_body_is_a_fault_of_the_server(stage, path, caplog):
    stage.actor.learn(CALL)
    assert stage.exchange(path, BODIES[path])[0] == 200
    rng, faults = random.Random(path), []
    for _ in range(MUTATIONS):
        stage.actor.learn(CALL)
        caplog.clear()
        status = stage.exchange(path, data := mutated(BODIES[path], rng))[0]
        # The log also has what fails once a stream has begun.
        errors = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
        if errors or status not in (200, 400, 404):
            faults.append((status, errors, data))
    assert not faults
    stage.until_idle()
