"""Requests shaped like Claude Code's, as its gateway reference and public captures show them."""

import json
from os.path import commonprefix

import pytest

from tests.server.apis.anthropic.support import acting, call_of, client_of, events_in, gist, prompt_of
from tests.support.apis import TEMPLATE
from tests.support.templates import template

CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h", "scope": "global"}}
READ = {
    "name": "Read",
    "description": "Reads a file.",
    "input_schema": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {"file_path": {"type": "string"}, "limit": {"type": "integer", "exclusiveMinimum": 0}},
        "required": ["file_path"],
        "additionalProperties": False,
    },
}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
BETAS = ["claude-code-20250219", "interleaved-thinking-2025-05-14", "mid-conversation-system-2026-04-07"]
ONLY_ONE_SYSTEM = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('System message must be first.') }}"
    "{% endfor %}" + TEMPLATE
)
OWN = {"system anywhere": TEMPLATE, "system only first": ONLY_ONE_SYSTEM}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def request(messages):
    return {
        "model": "claude-opus-4-7",
        "max_tokens": 64_000,
        "system": [
            text(f"x-anthropic-billing-header: cc_version=2.1.177.01c; cc_entrypoint=cli; cch={len(messages):05};"),
            text("You are a coding agent.", **CACHED),
            text("Keep answers short.", **CACHED),
        ],
        "messages": messages,
        "tools": [READ, SEARCH],
        "metadata": {"user_id": json.dumps({"device_id": "abc", "session_id": "def"})},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }


@pytest.mark.parametrize("name", [*OWN, "Qwen-Qwen3-0.6B"])
def test_each_turn_of_a_session_extends_the_last(tmp_path, name):
    messages = [
        {"role": "user", "content": [text("<system-reminder>Today is Monday.</system-reminder>"), text("Fix it.")]},
        {"role": "system", "content": "# Environment\nLinux"},
    ]
    with acting(tmp_path, OWN.get(name) or template(name)) as server:
        client, before = client_of(server, auth_token="sesame"), []
        for turn in range(4):
            line = call_of("Read", file_path=f"{turn}.py") if turn < 3 else "Fixed."
            server.actor.learn(f"<think>Step {turn}.</think>{line}")
            with client.beta.messages.stream(**request(messages), betas=BETAS, extra_query={"beta": "true"}) as stream:
                message = stream.get_final_message()
            assert server.actor.prompt[: len(before)] == before
            assert message.usage.cache_read_input_tokens >= len(before) // 32 * 32
            before = server.actor.prompt
            if turn < 3:
                assert gist(message) == [("thinking", ""), ("Read", {"file_path": f"{turn}.py"})]
                result = {"type": "tool_result", "tool_use_id": message.content[1].id, "content": f"Text {turn}"}
                messages += [
                    {"role": "assistant", "content": [block.to_dict() for block in message.content]},
                    {"role": "user", "content": [result]},
                    {"role": "system", "content": [text(f"<total_tokens>{9 - turn} left</total_tokens>", **CACHED)]},
                ]
        assert (gist(message)[1], message.stop_reason) == (("text", "Fixed."), "end_turn")
        prompt = prompt_of(server)
    places = [
        prompt.index(each) for each in ("coding agent", "Fix it.", "Linux", "Text 0", "9 left", "Text 1", "7 left")
    ]
    assert places == sorted(places)
    assert "billing" not in prompt and "web_search" not in prompt


def test_what_has_no_effect_is_named_and_the_first_event_has_the_prompts_usage(server):
    body = request([{"role": "user", "content": "Fix it."}]) | {"stream": True, "safeguards": [{"type": "x"}]}
    server.actor.learn("Done.")
    server.call("/v1/messages", body)
    connection = server.send("/v1/messages?beta=true", body)
    response = connection.getresponse()
    usage = next(each for each in events_in(response.read().decode()) if "message" in each)["message"]["usage"]
    connection.close()
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (1, len(server.actor.prompt) - 1)
    named = "context_management safeguards output_config.effort tools[].web_search_20250305 tools[].max_uses"
    assert set(response.headers["x-relume-ignored"].split(", ")) == set(named.split())


def test_the_billing_line_is_dropped_also_from_one_string(server):
    prompts = []
    for nonce in ("aaaaa", "bbbbb"):
        server.actor.learn("")
        system = f"x-anthropic-billing-header: cch={nonce};\n\nBe brief."
        server.call("/v1/messages", request([{"role": "user", "content": "Hi"}]) | {"system": system})
        prompts.append(prompt_of(server))
    assert "system\nBe brief.<|im_end|>" in commonprefix(prompts)  # noqa: RUF071 - these are no paths
