import pytest

from tests.support.responses import PATH, WEATHER

SEARCH = {"type": "web_search"}
HOME = {"type": "namespace", "name": "home", "tools": [WEATHER]}
PIXEL = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def saying(*parts, role="user"):
    return {"input": [{"role": role, "content": list(parts)}]}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": None}, "input", "missing"),
        ({"input": "la " * 5000}, "input", "context"),
        ({"input": [{"content": "Hi"}]}, "input[0].role", "missing"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "should be a message"),
        ({"input": [{"type": ["message"]}]}, "input[0]", "should be a message"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "input[0].call_id", "before it"),
        (saying({"type": "input_file", "file_id": "a"}), "input[0].content[0]", "input_text"),
        (saying({"type": "input_image", "file_id": "a"}), "input[0].content[0].image_url", "missing"),
        (saying(PIXEL | {"image_url": "cat.png"}), "input[0].content[0].image_url", "opens no file"),
        (saying(PIXEL, role="system"), "input[0]", "only a user's"),
        ({"messages": []}, "messages", "not supported"),
        ({"max_tokens": 5}, "max_tokens", "not supported"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"instruction": "Be brief."}, "instruction", "did you mean instructions"),
        ({"include": ["message.output_text.logprobs"]}, "include", "log-probabilities"),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "metadata", "16"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "needs both"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "tools[0].name", "missing"),
        ({"tools": [WEATHER | {"type": "fucntion"}]}, "tools", "did you mean function"),
        ({"tools": [HOME, WEATHER | {"name": "home__weather"}]}, "tools", "same name"),
        ({"tools": [HOME | {"tools": [WEATHER] * 300}] * 2}, "tools", "600 tools"),
        ({"tools": [SEARCH], "tool_choice": "required"}, "tool_choice", "'web_search'"),
        ({"tools": [SEARCH, WEATHER], "tool_choice": SEARCH}, "tool_choice", "'web_search'"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "time"}}, "tool_choice", "'time'"),
    ],
)
def test_a_refusal_names_its_cause(agent, fields, param, words):
    status, body = agent.call(PATH, {"input": "Hi", **fields})
    assert (status, body["error"]["type"], body["error"]["param"]) == (400, "invalid_request_error", param)
    assert words in body["error"]["message"]


def test_a_route_that_is_lacking_is_not_taken_for_an_id(agent):
    status, body = agent.call(PATH + "/compact", {"input": "Hi"})
    assert (status, body["error"]["code"]) == (404, "unknown_route")
