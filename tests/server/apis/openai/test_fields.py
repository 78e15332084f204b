"""Other programs' fields: taken as they mean them, or passed over and named. test_refusals.py has those refused."""

import json

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

import relume
from relume.server.apis.openai.messages import unheeded_details
from relume.server.apis.openai.schemas import ChatRequest
from relume.server.errors import ApiError
from tests.support.server import HELLO, make_tokenizer, scripted
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, write_hf_tokenizer

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def actor_server(tmp_path_factory):
    with scripted(make_tokenizer(tmp_path_factory.mktemp("tokenizer"))) as running:
        yield running


def ignored(server, path, body):
    response = server.send(path, body).getresponse()
    assert response.status == 200, response.read()
    response.read()
    return response.headers["x-relume-ignored"]


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"user": "me", "trace": None}, None),
        ({"client_metadata": {"a": 1}, "id_slot": -1, "stream": True}, "client_metadata, id_slot"),
        ({"messages": [HELLO[0] | {"type": "text"}] * 3}, "messages[].type"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi", "v": 1}]}]},
            "messages[].content[].v",
        ),
        ({"tools": [{"type": "function", "function": {"name": "f", "type": "function"}}]}, "tools[].function.type"),
        ({"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0}, "mirostat_tau"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "chat_template_kwargs.enable_thinking"),
        (
            {"chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": "none"},
            "chat_template_kwargs.enable_thinking",
        ),
        ({"a\r\nSet-Cookie: é\x1b": 1}, "a%0D%0ASet-Cookie%3A%20%C3%A9%1B"),
    ],
)
def test_a_field_without_effect_is_named_in_a_header(actor_server, fields, names):
    assert ignored(actor_server, CHAT, {"messages": HELLO, "max_tokens": 1} | fields) == names


def test_a_variable_counts_as_read_only_by_its_whole_name(tmp_path):
    body = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
    with scripted(make_tokenizer(tmp_path, "{{ enable_thinking }}" + CHAT_TEMPLATE)) as server:
        for path in (CHAT, "/tokenize"):
            assert ignored(server, path, body) == "chat_template_kwargs.thinking"


def test_a_variable_of_the_template_for_tools_is_read_only_with_tools(tmp_path):
    write_hf_tokenizer(tmp_path)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}{{ mood }}" + CHAT_TEMPLATE)
    body = {"messages": HELLO, "chat_template_kwargs": {"mood": "calm"}}
    with scripted(relume.Tokenizer(tmp_path)) as server:
        for path in (CHAT, "/tokenize"):
            assert ignored(server, path, body) == "chat_template_kwargs.mood"
            assert not ignored(server, path, body | {"tools": [{"type": "function", "function": {"name": "f"}}]})


def test_it_is_logged_once_and_reaches_no_template(actor_server, caplog):
    def tokens(**more):
        tools = [{"type": "function", "function": {"name": "f", **more}, **more}]
        return actor_server.call("/tokenize", {"messages": [HELLO[0] | more], "tools": tools})[1]["tokens"]

    assert tokens(**{"odd\none": 1}) == tokens(**{"odd\none": 2}) == tokens()
    assert caplog.text.count("messages[].odd%0Aone") == 1


def test_the_header_stays_short(actor_server):
    names = ignored(actor_server, COMPLETE, {"prompt": "Hi"} | {f"{number}{'x' * 999}": 1 for number in range(200)})
    assert len(names) < 2100 and names.endswith("and 170 more")


def test_no_field_of_openais_is_passed_over_as_unknown():
    for name in CompletionCreateParamsStreaming.__annotations__:
        unknown = []
        try:
            ChatRequest.read(json.dumps({"messages": HELLO, name: "odd"}).encode(), unknown)
        except ApiError as error:
            assert error.param == name and error.code != "unknown_parameter"
        assert not unknown


def test_the_pictures_detail_may_be_low():
    part = {"type": "image_url", "image_url": {"url": "data:", "detail": "low"}}
    body = ChatRequest.read(json.dumps({"messages": [{"role": "user", "content": [part]}]}).encode())
    assert unheeded_details(body.messages) == ["messages[].content[].image_url.detail"]


def answer(server, **fields):
    status, answer = server.call(COMPLETE, {"prompt": "Hi", "seed": 1} | fields)
    assert status == 200, answer
    return [choice["text"] for choice in answer["choices"]]


SCHEMA = {"enum": ["this"]}
AS_OPENAI = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"n_cmpl": 2}, {"n": 2}),
        ({"repeat_penalty": 0.01}, {"repetition_penalty": 0.01}),
        ({"logit_bias": [[70, 50], [71, False]]}, {"logit_bias": {"70": 50, "71": -100}}),
        ({"json_schema": SCHEMA}, AS_OPENAI),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, AS_OPENAI),
        ({"grammar": 'root ::= "\\"this\\""'}, AS_OPENAI),
    ],
)
def test_llama_cpps_spellings(server, theirs, ours):
    assert answer(server, **theirs) == answer(server, **ours) != answer(server)


def test_a_grammar_in_a_chat(server):
    assert server.chat(extra_body={"grammar": 'root ::= "yes" | "no"'}).choices[0].message.content in ("yes", "no")


def test_minus_one_is_a_random_seed_and_no_limit(server):
    assert answer(server, seed=-1, temperature=2) != answer(server, seed=-1, temperature=2)
    endless = {"max_tokens": -1, "extra_body": {"ignore_eos": True}}
    assert server.complete([5] * 480, **endless).usage.total_tokens >= 512
    assert server.chat([{"role": "user", "content": "x" * 450}], **endless).usage.total_tokens >= 512


def test_cache_prompt_can_keep_a_prompt_from_the_prefix_cache(server):
    usages = [server.complete([6] * 99, extra_body={"cache_prompt": each}).usage for each in (True, True, False)]
    assert [usage.prompt_tokens_details.cached_tokens > 0 for usage in usages] == [False, True, False]
