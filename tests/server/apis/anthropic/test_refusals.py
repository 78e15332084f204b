import re

import anthropic
import pytest

from tests.server.apis.anthropic.support import ASK, WEATHER, client_of
from tests.support.server import HELLO

SEARCH = {"type": "web_search_20250305", "name": "web_search"}
FORMAT = {"type": "json_schema", "schema": {}}


def saying(role, **block):
    return {"messages": [*HELLO, {"role": role, "content": [block]}, *HELLO]}


REFUSED = [
    ({"max_tokens": None}, "max_tokens is missing"),
    ({"max_tokens": -1}, "max_tokens: Input should be greater than or equal to 0"),
    ({"messages": []}, "messages: List should have at least 1"),
    ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0]: Input should be a message whose role is"),
    ({"messages": [{"role": "user"}]}, "messages[0].content is missing"),
    ({"messages": [{"role": ["user"], "content": 1}]}, "messages[0]: Input should be a message"),
    (saying("user", type="text", text=1), "messages[1].content[0].text: Input should be a valid string"),
    (saying("user", type="tool_use", id="a", name="f", input={}), "messages[1].content[0]: Input should be a user's"),
    (saying("assistant", type="image"), "Input should be an assistant's block"),
    (saying("system", type="image"), "messages[1].content[0].type: Input should be 'text'"),
    (saying("user", type="tool_result", tool_use_id="a"), "tool_use_id is not the id of an earlier tool_use"),
    (saying("user", type="image", source={"type": "url", "url": "picture.png"}), "opens no file and no address"),
    (saying("user", type="image", source={"type": "base64", "data": "é"}), "source.data is not valid base64"),
    (saying("user", type="document", source={"type": "base64", "data": ""}), "reads no PDF"),
    (
        saying("user", type="document", source={"type": "text", "data": ""}, citations={"enabled": True}),
        "messages[1].content[0].citations is not supported",
    ),
    (saying("assistant", type="thinking", signature="relume1:?"), "signature is not valid base64"),
    ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].type: Input should be 'custom'"),
    ({"tools": [{"name": "f"}]}, "tools[0].input_schema is missing"),
    ({"tools": [WEATHER, WEATHER]}, "two tools have the same name"),
    ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, 'needs both type "tool" and name'),
    ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "f"}}, "not in tools"),
    ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "requires web_search_20250305"),
    ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "requires web_search_20250305"),
    ({"output_format": FORMAT, "output_config": {"format": FORMAT}}, "give only one"),
    ({"mcp_servers": [{"name": "x"}]}, "mcp_servers is not supported"),
    ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
    ({"stop_sequence": ["x"]}, "did you mean stop_sequences?"),
]


@pytest.mark.parametrize("fields, words", REFUSED, ids=[words for _, words in REFUSED])
def test_a_bad_request_is_told_its_fault(server, fields, words):
    status, body = server.call("/v1/messages", ASK | {"stream": True} | fields)
    assert (status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert words in body["error"]["message"]


@pytest.mark.parametrize("words", [5000, 50_000])  # the second is refused from its beginning alone
def test_a_prompt_that_is_too_long_gets_the_words_that_agents_look_for(server, words):
    client, messages = client_of(server), [{"role": "user", "content": " dog" * words}]
    counted = client.messages.count_tokens(model="any", messages=messages).input_tokens
    with pytest.raises(anthropic.BadRequestError) as refusal:
        client.messages.create(**ASK | {"messages": messages})
    assert refusal.value.body["error"]["message"] == f"prompt is too long: {counted} tokens > 4096 maximum"


def test_a_text_past_the_limit_of_characters_is_too_long_as_well(server):
    body = server.call("/v1/messages", ASK | {"system": "x" * 2**22})[1]
    assert re.match("prompt is too long: .* characters", body["error"]["message"])


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
def test_the_key_guards_each_route(server, path):
    server.actor.learn("")
    for headers in ({}, {"x-api-key": "wrong"}, {"Authorization": "Bearer wrong"}):
        status, body = server.call(path, ASK, headers)
        assert (status, body["type"], body["error"]["type"]) == (401, "error", "authentication_error")
    assert server.actor.prompt is None
    for headers in ({"x-api-key": "sesame"}, {"Authorization": "Bearer sesame"}):
        assert server.call(path, ASK, headers)[0] == 200


def test_a_lacking_route_says_so_in_anthropics_shape(server):
    for path, words in (("/v1/messages/batches", "has no route"), ("/v1/v1/messages", "base URL")):
        status, body = server.call(path, ASK)
        assert (status, body["error"]["type"]) == (404, "not_found_error") and words in body["error"]["message"]
