"""What requests may hold, and for how long."""

import base64
import io
import json
import socket
import threading
from http.client import HTTPResponse

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from pydantic import ValidationError

from relume.runtime.core import Core
from relume.runtime.properties import Properties
from relume.server import limits
from relume.server.apis.openai.schemas import ChatRequest, CompletionRequest
from relume.server.json_size import checked_size
from relume.types.abandonment import stop_if_abandoned
from tests.support.server import HELLO, hosting, make_tokenizer, scripted, until
from tests.support.tiny_vlms import tiny_vlm

MIB = 2**20
COMPLETE = "/v1/completions"
LARGE = "slow " + "x" * 30_000  # enough to need a turn


@pytest.fixture
def server(tmp_path):
    with scripted(make_tokenizer(tmp_path), max_queue=4, queue_bytes=32 * MIB) as running:
        yield running
        running.until_idle()


def begin_upload(server, sent, declared=8 * MIB):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(f"POST {COMPLETE} HTTP/1.1\r\nContent-Length: {declared}\r\n\r\n".encode() + b" " * sent)
    return connection


def response_to(connection):
    (response := HTTPResponse(connection)).begin()
    return response


def hold_up(server):
    """Prompts that begin with "slow" stay in their preparation until the event is set."""
    entered, release, encode = [], threading.Event(), server.core.encode

    def slow_encode(prompt, templated):
        if prompt.startswith("slow"):
            entered.append(prompt)
            assert release.wait(60)
        return encode(prompt[:10], templated)

    server.core.encode = slow_encode
    return entered, release


MANY = 5000


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        *((ChatRequest, {name: [1] * MANY}) for name in ("modalities", "stop", "messages", "tools", "logit_bias")),
        (ChatRequest, {"logit_bias": {f"x{number}": "y" for number in range(MANY)}}),
        (ChatRequest, {"messages": [{"role": "user", "content": [1] * MANY, "tool_calls": [1] * MANY}]}),
        (CompletionRequest, {"prompt": [0.5] * MANY}),
        (CompletionRequest, {"prompt": [[0.5] * MANY] * 20}),
    ],
    ids=range(9),
)
def test_validation_stops_at_the_first_errors(kind, fields):
    with pytest.raises(ValidationError) as refusal:
        kind.model_validate({"messages": HELLO} | fields)
    assert refusal.value.error_count() <= 512


TEXTS = st.text('"\\,[{u é')
VALUES = st.recursive(
    st.integers() | TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8
)


@given(VALUES, st.booleans())
def test_a_body_is_sized_without_being_parsed(value, ascii_only):
    def structures(item):
        if isinstance(item, dict):
            return 1 + len(item) + sum(map(structures, item.values()))
        return 1 + sum(map(structures, item)) if isinstance(item, list) else int(isinstance(item, str))

    assert checked_size(json.dumps(value, ensure_ascii=ascii_only).encode()).structures == structures(value)


def test_a_body_that_is_costly_to_parse_is_not_parsed(server):
    status, answer = server.call(COMPLETE, b'{"x": [' + b"[]," * limits.BODY_STRUCTURES + b"and no JSON")
    assert status == 413 and "524,291 strings, lists and objects" in answer["error"]["message"]
    status, answer = server.call("/v1/chat/completions", {"metadata": [1] * (limits.BODY_VALUES + 1)})
    assert status == 413 and "524,289 values" in answer["error"]["message"]
    assert checked_size(json.dumps(["[]," * limits.BODY_STRUCTURES, 1]).encode())[1:] == (2, 2)


@given(VALUES, st.integers(0, 60))
@example([[0]], 3)
def test_a_length_is_exact_up_to_its_limit_and_never_too_high(value, limit):
    exact = len(json.dumps(value, ensure_ascii=False))
    assert min(exact, limit + 1) <= limits.json_length(value, limit) <= exact


def test_stalled_uploads_have_a_place_in_the_queue_until_they_time_out(server, monkeypatch):
    stalled = [begin_upload(server, 10) for _ in range(4)]
    until(lambda: server.metric("queue_memory_bytes") == 4 * 2 * 10)
    assert server.call(COMPLETE, {"prompt": "Hi"})[0] == 429
    for connection in stalled:
        connection.close()
    server.until_idle()
    monkeypatch.setattr(limits, "UPLOAD_SECONDS", 0.05)
    with begin_upload(server, 10) as connection:
        response = response_to(connection)
        assert response.status == 408 and b"stalled" in response.read() and not connection.recv(1)


def test_large_requests_share_the_budget_and_leave_room_for_small_ones(server):
    with begin_upload(server, 11 * MIB, 12 * MIB):
        until(lambda: server.metric("queue_memory_bytes") == 22 * MIB)
        status, answer = server.call(COMPLETE, {"prompt": "Hi", "user": "x" * 2 * MIB})
        assert (status, answer["error"]["code"]) == (429, "queue_full")
        assert server.complete().choices
    server.until_idle()
    assert server.complete(user="x" * 2 * MIB).choices


@pytest.mark.parametrize(
    "fields",
    [
        {"user": "x" * 13 * MIB},
        {"prompt": [5] * 1000, "n": 100, "echo": True, "logprobs": 5},
        {"prompt": ["Hi"] * 256, "logit_bias": {str(token): 1 for token in range(600)}},
    ],
    ids=["body", "echo", "biases"],
)
def test_a_request_that_could_never_fit_is_told_so(server, fields):
    status, answer = server.call(COMPLETE, {"prompt": "Hi"} | fields)
    assert status == 413 and "--queue-memory" in answer["error"]["message"]


def test_an_answer_that_outgrows_the_budget_is_ended(server):
    body = {"prompt": "Hi", "n": 16, "logprobs": 20, "max_tokens": 120, "ignore_eos": True}
    status, answer = server.call(COMPLETE, body)
    assert status == 429 and "outgrew the server's --queue-memory" in answer["error"]["message"]


def test_an_unread_answer_counts_until_its_client_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "READ_SECONDS", 0.5)
    with scripted(make_tokenizer(tmp_path)) as server:
        unread = server.send(COMPLETE, {"prompt": [5] * 500, "n": 30, "echo": True, "logprobs": 20, "max_tokens": 0})
        until(lambda: server.metric("requests_total") == 1)
        assert server.metric("queue_memory_bytes") > 10 * MIB
        server.until_idle()
        unread.close()


def test_headers_that_never_end(server, monkeypatch):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: ")
        with pytest.raises(ConnectionError):
            connection.sendall(b"x" * 64 * MIB)
    monkeypatch.setattr(limits, "HEAD_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        assert not connection.recv(1)
    monkeypatch.undo()


def test_slow_preparations_take_turns_and_one_whose_client_left_never_runs(server, monkeypatch):
    monkeypatch.setattr(limits, "SLOW_PREPARATIONS", 1)
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.05)
    server.complete()  # the first request has imports to do
    entered, release = hold_up(server)
    first = server.send(COMPLETE, {"prompt": LARGE})
    until(lambda: entered)
    second = server.send(COMPLETE, {"prompt": LARGE, "stream": True})
    assert second.getresponse().readline() == b": keep-alive\n"
    assert server.complete().choices
    second.close()
    until(lambda: server.metric("errors_total", status="499") == 1)
    release.set()
    assert first.getresponse().status == 200
    server.until_idle()
    assert len(entered) == 1


def test_a_preparation_has_a_deadline(server, monkeypatch):
    monkeypatch.setattr(limits, "PREPARATION_SECONDS", 0.05)
    _, release = hold_up(server)
    status, answer = server.call(COMPLETE, {"prompt": "slow"})
    release.set()
    assert (status, answer["error"]["code"]) == (503, "preparation_timeout")


def test_a_preparation_stops_once_its_client_has_gone(server):
    entered, stopped = threading.Event(), threading.Event()

    def endless_encode(prompt, templated):
        entered.set()
        try:
            while not stopped.wait(0.01):
                stop_if_abandoned()
        finally:
            stopped.set()

    server.core.encode = endless_encode
    connection = server.send(COMPLETE, {"prompt": "slow"})
    assert entered.wait(60) and not stopped.is_set()
    connection.close()
    assert stopped.wait(60)


def test_a_stream_that_waits_is_kept_alive_and_a_late_error_is_an_event(server, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.02)
    _, release = hold_up(server)
    server.actor.learn("Here")
    stream = server.complete("slow", stream=True, extra_body={"trace": 1})
    assert stream.response.headers["x-relume-ignored"] == "trace"
    failing = server.send(COMPLETE, {"prompt": "slow", "stream": True, "min_tokens": 99}).getresponse()
    assert failing.status == 200
    release.set()
    assert "".join(chunk.choices[0].text for chunk in stream) == "Here"
    assert b'\n\ndata: {"error":{"message":"min_tokens must' in failing.read()


def test_a_stream_is_kept_alive_while_a_call_is_held_back(server, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.02)
    server.actor.learn('<tool_call>\n{"name": "f", "arguments": {"text": "' + "la " * 1000)
    body = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}], "stream": True}
    server.actor.before_pass = lambda: threading.Event().wait(0.005)
    connection = server.send("/v1/chat/completions", body)
    lines = iter(connection.getresponse())
    assert any(b'"role"' in line for line in lines)
    assert [next(lines) for _ in range(4)] == [b"\n", b": keep-alive\n"] * 2
    connection.close()


def test_pictures_count_by_their_headers_and_wait_scaled_down(tmp_path, monkeypatch):
    def about(side):
        Image.new("RGB", (side, side)).save(file := io.BytesIO(), "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}

    core, release = Core.load(tiny_vlm("idefics3").save(tmp_path / "model"), Properties()), threading.Event()
    step = core.engine.step
    monkeypatch.setattr(core.engine, "step", lambda: release.wait(60) and step())
    with hosting(core, queue_bytes=80 * MIB) as server:
        status, answer = server.call("/v1/chat/completions", about(2400))
        assert status == 413 and "with its pictures" in answer["error"]["message"]
        waiting = server.send("/v1/chat/completions", about(2100) | {"max_tokens": 1})
        until(lambda: server.metric("requests_waiting") == 1)
        assert 0 < server.metric("queue_memory_bytes") < MIB
        release.set()
        assert waiting.getresponse().status == 200
