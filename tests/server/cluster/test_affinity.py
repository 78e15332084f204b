import json

import pytest

from relume.server.cluster.affinity import routing_text


def routed(**body):
    return routing_text(json.dumps(body).encode())


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({"messages": [{"role": "system", "content": "Rules. "}, *user("Why?")]}, "Rules. Why?"),
        ({"input": "Why?", "instructions": "Rules. "}, "Rules. Why?"),
        ({"messages": user("Why?"), "system": "Rules. "}, "Rules. Why?"),
        ({"prompt": "Why?", "system": "Rules. "}, "Rules. Why?"),
        ({"prompt": "Why?", "context": [7, 8]}, "78Why?"),
        ({"suffix": "c", "prompt": "b"}, "bc"),
        (
            {"input_suffix": "d", "prompt": "c", "input_prefix": "b", "input_extra": [{"filename": "f", "text": "a"}]},
            "abcd",
        ),
        ({"prompt": "a" * 9000, "suffix": "b"}, "a" * 8192),
    ],
    ids=["chat", "responses", "anthropic", "ollama", "ollama's context", "completion", "infill", "long"],
)
def test_each_api_is_routed_by_its_prompt_in_order(body, text):
    assert routed(**body) == text


def test_the_turns_of_an_anthropic_chat_begin_alike():
    def turn(number, content):
        system = [f"x-anthropic-billing-header: cch={number};", "Rules. "]
        return routed(system=[{"type": "text", "text": text} for text in system], messages=user(content))

    marked = [{"type": "text", "text": "Why?", "cache_control": {"type": "ephemeral"}}]
    assert turn(1, marked) == turn(2, "Why?") == "Rules. Why?"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"messages": 3}', b'{"messages": [3]}'])
def test_a_bad_body_is_left_to_a_replica(body):
    assert routing_text(body) == ""
