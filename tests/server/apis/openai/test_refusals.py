"""Bad input gets a 4xx with OpenAI's error object, and never reaches the engine."""

import socket

import openai
import pytest

from relume.cli.main import main
from relume.server import limits
from tests.support.server import HELLO, make_tokenizer, scripted

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
TOOL = {"type": "function", "function": {"name": "f"}}
TEXT_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "string"}}}


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": definition}}}


def said(content, role="user", **more):
    return {"messages": [{"role": role, "content": content, **more}]}


def picture(url):
    return {"type": "image_url", "image_url": {"url": url}}


BAD_CHATS = [
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": None}, "messages", "missing"),
    ({"messages": HELLO * (limits.MESSAGES + 1)}, "messages", "at most 4096"),
    ({"messages": ["Hi"]}, "messages[0]", "an object"),
    (said("Hi", "robot"), "messages[0].role", "'robot'"),
    (said(5), "messages[0].content", "string"),
    (said([{"type": "text"}]), "messages[0].content[0]", "must hold text"),
    (said([{"type": "input_audio"}]), "messages[0].content[0].type", "input_audio"),
    (said("Hi", audio={"id": "a"}), "messages[0].audio", "not supported"),
    (said([picture("data:image/png;base64,AA==")] * 129), "messages", "limit is 128"),
    (said([picture("data:image/png;base64,AA==")], "system"), "messages[0]", "only a user's"),
    (said([picture("data:image/png;base64,AA==")]), None, "no vision tower"),
    (said("half \ud83d"), None, "half of a character"),
    (said("x" * (limits.TEXT_CHARACTERS + 1)), "messages", "context holds 512"),
    ({"temperature": "0.5"}, "temperature", "number"),
    ({"temperature": 2.5}, "temperature", "equal to 2"),
    ({"temperature": float("nan")}, None, "not valid JSON"),
    ({"max_tokens": True}, "max_tokens", "integer"),
    ({"max_tokens": 0}, "max_tokens", "equal to 1"),
    ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "differ"),
    ({"max_tokens": 1, "min_tokens": 2}, "min_tokens", "at most"),
    ({"n": 129}, "n", "128"),
    ({"seed": 2**64}, "seed", "less than"),
    ({"stop": ["a", ""]}, "stop[1]", "at least 1"),
    ({"stop": ["a"] * 65}, "stop", "at most 64"),
    ({"repetition_penalty": 1e-40}, "repetition_penalty", "0.01"),
    ({"logit_bias": {"x": 1}}, "logit_bias.x", "pattern"),
    ({"logit_bias": {"1": 101}}, "logit_bias.1", "100"),
    ({"logit_bias": {"384": 1}}, None, "384"),
    ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    ({"functions": [{"name": "f"}]}, "functions", "not supported"),
    ({"mirostat": 2}, "mirostat", "not supported"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt", "give one"),
    ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repetition_penalty", "differ"),
    ({"repeat_penalty": "high"}, "repeat_penalty", "number"),
    ({"temprature": 0}, "temprature", "did you mean temperature?"),
    ({"maxTokens": 1}, "maxTokens", "did you mean max_tokens?"),
    ({"sotp": "a"}, "sotp", "did you mean stop?"),
    ({"messages": [{"role": "user", "contents": "Hi"}]}, "messages[0].contents", "did you mean content?"),
    ({f"extra{number}": 1 for number in range(300)}, None, "over 256 unknown fields"),
    ({"grammar": 'root ::= "a"', "tools": [TOOL]}, "grammar", "tools"),
    ({"grammar": 'root ::= "a"', "json_schema": {}}, "response_format", "only one"),
    ({"logit_bias": [["5", 1]]}, "logit_bias", "by their ids"),
    ({"stop": 5}, "stop", "a string or a list of strings"),
    ({"tool_choice": "any"}, "tool_choice", "'required'"),
    ({"tool_choice": {"type": "function"}}, "tool_choice.function", "missing"),
    ({"modalities": ["audio"]}, "modalities[0]", "'text'"),
    ({"chat_template_kwargs": {"messages": []}}, None, "cannot set"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "both"),
    (schema({"type": "nonsense"}), None, "nonsense"),
    (schema({"type": "array", "uniqueItems": True}), None, "uniqueItems"),
    (schema({"$ref": "#/nowhere"}), None, "nowhere"),
    (schema({"enum": ["x" * limits.SCHEMA_CHARACTERS]}), "response_format", "262,144"),
    ({"tool_choice": "required"}, "tool_choice", "needs tools"),
    ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice", "not in"),
    ({"tools": [TEXT_TOOL], "tool_choice": "required"}, "tools", 'of type "object"'),
    ({"tools": [TOOL, TOOL]}, "tools", "same name"),
    ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools[0].function.name", "pattern"),
]
BAD_COMPLETIONS = [
    ({"prompt": ""}, "prompt", "empty"),
    ({"prompt": []}, "prompt", "empty"),
    ({"prompt": [[5], [384]]}, "prompt", "384"),
    ({"prompt": [-1]}, "prompt", "-1"),
    ({"prompt": [10**30]}, "prompt", "outside the vocabulary"),
    ({"prompt": [5] * (limits.TEXT_CHARACTERS + 1)}, "prompt", "at most 2097152 items"),
    ({"prompt": [5, 6, "a"]}, "prompt[2]", "valid integer"),
    ({"prompt": ["a", 5]}, "prompt[1]", "a string or a list of token ids"),
    ({"prompt": [[5, None]]}, "prompt[0][1]", "valid integer"),
    ({"prompt": [1.5]}, "prompt[0]", "1.5"),
    ({"prompt": ["a", [5] * 600]}, "prompt", "600 tokens, but the maximum context length is 512"),
    ({"prompt": ["a"] * 100, "n": 3}, "prompt", "256"),
    ({"max_tokens": 0}, "max_tokens", "echo"),
    ({"logprobs": 21}, "logprobs", "20"),
    ({"best_of": 2}, "best_of", "not supported"),
    ({"suffix": 1}, "suffix", "string"),
]
CASES = [
    *((CHAT, {"messages": HELLO, "stream": True} | fields, *rest) for fields, *rest in BAD_CHATS),
    *((COMPLETE, {"prompt": "Hi"} | fields, *rest) for fields, *rest in BAD_COMPLETIONS),
    *((CHAT, body, None, "not valid JSON") for body in (b"", b'{"messages": ', b'"\xff"', b"[" * 100_000)),
    (CHAT, b"[]", None, "an object"),
    ("/tokenize", {}, None, "give prompt"),
    ("/tokenize", {"prompt": "a", "messages": HELLO}, None, "give prompt"),
    ("/detokenize", {"tokens": [384]}, None, "384"),
    ("/detokenize", {"tokens": [10**30]}, "tokens[0]", "less than"),
]


@pytest.mark.parametrize(("path", "body", "param", "words"), CASES, ids=range(len(CASES)))
def test_a_bad_request(server, path, body, param, words):
    before = server.metric("prompt_tokens_total")
    status, answer = server.call(path, body)
    error = answer["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert words in error["message"] and "\n" not in error["message"] and len(error["message"]) < 400
    assert (server.metric("prompt_tokens_total"), server.metric("requests_running")) == (before, 0)


def test_a_text_far_over_the_context_is_refused_early_but_can_be_counted(server):
    messages = [{"role": "user", "content": "word " * 10_000}]
    for path, param, value in ((CHAT, "messages", messages), ("/v1/completions", "prompt", "word " * 10_000)):
        status, answer = server.call(path, {param: value})
        assert (status, answer["error"]["code"], answer["error"]["param"]) == (400, "context_length_exceeded", param)
        assert "beginning alone" in answer["error"]["message"]
        assert server.call("/tokenize", {param: value})[1]["count"] >= 10_000


def test_the_client_raises_its_own_errors(server):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.chat([{"role": "user", "content": "x" * 600}])
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("another")
    with pytest.raises(openai.NotFoundError, match="has no route"):
        server.client.moderations.create(model="any", input="Hi")
    assert server.call(CHAT)[0] == 405


def test_a_large_body_is_refused_by_its_declared_length_or_as_it_comes(server):
    declared = {"Authorization": "Bearer sesame", "Content-Length": str(limits.BODY_BYTES + 1)}
    assert server.call(CHAT, b"", declared)[0] == 413
    status, answer = server.call(CHAT, (b" " * 2**20 for _ in range(33)))
    assert (status, answer["error"]["message"]) == (413, "the body is over the limit of 32 MiB; send less")


@pytest.mark.parametrize("authorization", [None, "", "Bearer", "Bearer sesam", "Basic sesame", "Bearer sésame"])
def test_the_key_guards_every_route_that_reaches_the_model(server, authorization):
    headers = {} if authorization is None else {"Authorization": authorization}
    for path in (CHAT, COMPLETE, "/tokenize", "/detokenize", "/v1/models", "/v1/models/tiny-llama"):
        status, answer = server.call(path, None if "models" in path else {}, headers)
        assert (status, answer["error"]["code"]) == (401, "invalid_api_key")


@pytest.mark.parametrize(
    ("template", "words"), [("{{ raise_exception('Say please') }}", "Say please"), ("", "no chat")]
)
def test_a_template_that_refuses_or_is_missing(tmp_path, template, words):
    with scripted(make_tokenizer(tmp_path, template)) as server, pytest.raises(openai.BadRequestError, match=words):
        server.chat()


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--api-key", ""], "--api-key"), (["--host", ""], "--host"), (["--ray-address", "auto"], "needs --replicas")],
)
def test_bad_flags(tiny_llama, capsys, flags, words):
    assert main(["serve", str(tiny_llama), *flags]) == 1
    assert words in capsys.readouterr().err


def test_a_taken_port_is_found_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "missing.gguf", "--port", str(taken.getsockname()[1])]) == 1
    assert "choose another --host or --port" in capsys.readouterr().err
