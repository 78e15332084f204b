"""What clients and their frameworks send, and what they make of the answers."""

import signal
import socket

import pytest
from transformers import AutoTokenizer

from relume.server.process import listen
from tests.support.server import HELLO, make_tokenizer, scripted, serving

CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def test_the_clients_stream_helper_rebuilds_the_whole_answer(server):
    fields = {"seed": 7, "n": 3, "max_tokens": 5, "logprobs": True}
    with server.client.chat.completions.stream(model="any", messages=HELLO, **fields) as stream:
        rebuilt = stream.until_done().current_completion_snapshot.choices
    assert [each.logprobs.content for each in rebuilt] == [
        each.logprobs.content for each in server.chat(**fields).choices
    ]


def test_a_control_token_can_be_a_stop_string(tmp_path):
    with scripted(make_tokenizer(tmp_path, control=["<|file_sep|>"])) as server:
        server.actor.learn("one<|file_sep|>two")
        assert server.chat().choices[0].message.content == "onetwo"
        assert server.chat(stop="<|file_sep|>").choices[0].message.content == "one"
        server.actor.prompt = server.core.tokenizer.encode_ids("a<|file_sep|>b")  # an echo asks about its parts first
        fields = {"stop": ["x", "<|file_sep|>"], "echo": True, "logprobs": 0, "extra_body": {"ignore_eos": True}}
        choice = server.complete("a<|file_sep|>b", **fields).choices[0]
        assert (choice.text, choice.finish_reason) == ("a<|file_sep|>bone", "stop")


def test_what_frameworks_add_to_a_past_answer_changes_nothing(server):
    def tokens(**answer):
        messages = [*HELLO, {"role": "assistant", "tool_calls": [CALL], **answer}]
        return server.call("/tokenize", {"messages": messages})[1]["tokens"]

    part = {"type": "text", "text": "Hi", "id": "lc_1", "annotations": []}
    assert tokens(content=[part], provider_specific_fields={}, function_call=None, audio=None) == tokens(content="Hi")


def test_a_schema_with_many_optional_properties(server):
    schema = {"type": "object", "properties": {f"p{number}": {"type": "string"} for number in range(2400)}}
    answer = server.chat(max_tokens=3, response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    assert answer.choices[0].message.content.startswith("{")


def test_a_connection_holds_back_no_small_write():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        connection, _ = listener.accept()
        with connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_wakes_an_idle_server(tiny_llama, sent, status):
    with serving(tiny_llama) as server:
        assert server.call("/health")[0] == 200
        server.process.send_signal(sent)
        assert server.process.wait(30) == status
        assert "Traceback" not in server.log.read_text()


def test_lm_evals_remote_tokenizer(server, tiny_llama):
    """It takes the end token's id from its text, and renders chats itself."""
    reference, info = AutoTokenizer.from_pretrained(tiny_llama), server.call("/tokenizer_info")[1]
    for name in ("bos_token", "eos_token", "pad_token", "chat_template"):
        assert info[name] == getattr(reference, name)
    tokens = server.call("/tokenize", {"prompt": info["eos_token"], "add_special_tokens": False})[1]["tokens"]
    assert tokens == [reference.eos_token_id]
    assert server.call("/tokenizer_info", headers={})[0] == 401
