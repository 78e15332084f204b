"""Clients that leave or dawdle, a full queue, a failing model, and the end of the process."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.server import make_tokenizer, scripted, serving, until
from tests.support.tiny_models import tiny_model

LONG = {"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture
def server(tmp_path):
    with scripted(make_tokenizer(tmp_path), max_queue=3) as running:
        yield running
        running.actor.before_pass = lambda: None
        running.until_idle()


class Turnstile:
    """Lets the model make only as many passes as a test allows."""

    def __init__(self, actor, passes):
        self._allowed, self.reached = threading.Semaphore(passes), 0
        actor.before_pass = self._enter

    def _enter(self):
        self.reached += 1
        assert self._allowed.acquire(timeout=60)

    def allow(self, passes=10**4):
        self._allowed.release(passes)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_blocks_within_a_step(server, stream):
    turnstile, requests, submit = Turnstile(server.actor, 3), [], server.core.engine.submit
    server.core.engine.submit = lambda submission: requests.append(submit(submission)) or requests[-1]
    connection = server.send("/v1/completions", LONG | {"stream": stream, "n": 2})
    until(lambda: turnstile.reached == 4)
    assert server.metric("kv_cache_usage_ratio") > 0
    connection.close()
    until(lambda: requests[0].status)
    turnstile.allow()
    until(lambda: server.metric("requests_total", outcome="cancelled") == 1)
    assert (turnstile.reached, server.metric("kv_cache_usage_ratio")) == (4, 0)


def test_slow_preparation_holds_up_no_stream_and_its_client_may_leave(server):
    entered, release, encode = threading.Event(), threading.Event(), server.core.encode

    def slow_encode(prompt, templated):
        if prompt == "slow":
            entered.set()
            assert release.wait(60)
        return encode(prompt, templated)

    server.core.encode = slow_encode
    connection = server.send("/v1/completions", LONG | {"prompt": "slow"})
    assert entered.wait(60)
    connection.close()
    server.actor.learn("Still here")
    assert "".join(chunk.choices[0].text for chunk in server.complete(stream=True)) == "Still here"
    until(lambda: server.metric("errors_total", status="499") == 1)
    release.set()
    until(lambda: server.metric("queue_memory_bytes") == 0)
    assert server.metric("requests_total") == 1  # the other never reached the engine


def test_a_long_prompt_shares_each_step_with_a_running_stream(server):
    turnstile = Turnstile(server.actor, 1)
    running = server.send("/v1/completions", LONG | {"stream": True, "max_tokens": 8})
    until(lambda: turnstile.reached == 2)
    long = server.send("/v1/completions", {"prompt": [5] * 1000, "max_tokens": 1})
    until(lambda: server.metric("requests_waiting") == 1)
    turnstile.allow()
    assert long.getresponse().status == running.getresponse().status == 200
    assert [(batch[0], len(batch)) for batch in server.actor.batches[2:6]] == [(3, 256), (4, 256), (5, 256), (6, 236)]


def test_a_full_queue_refuses_at_once_and_then_recovers(server):
    turnstile = Turnstile(server.actor, 0)
    waiting = [server.send("/v1/completions", {"prompt": "Hi"}) for _ in range(3)]
    until(lambda: server.metric("requests_waiting") == 3)
    with pytest.raises(openai.RateLimitError) as refusal:
        server.complete()
    assert refusal.value.response.headers["retry-after"] == "1"
    assert server.call("/health")[0] == 200
    turnstile.allow()
    assert [connection.getresponse().status for connection in waiting] == [200] * 3
    assert server.complete().choices


def test_a_client_that_does_not_read_holds_no_blocks_and_disturbs_nobody(server):
    body = LONG | {"stream": True, "logprobs": 20, "prompt": ["Hi"] * 24, "max_tokens": 60}
    slow = server.send("/v1/completions", body)
    until(lambda: server.metric("generated_tokens_total") == 24 * 60)
    assert server.complete().choices and server.metric("kv_cache_usage_ratio") == 0
    text = slow.getresponse().read()
    assert text.count(b'"finish_reason":"length"') == 24 and text.endswith(b"[DONE]\n\n")


def test_a_request_that_outgrows_the_kv_cache_fails_alone(server):
    with pytest.raises(openai.BadRequestError, match="more than the KV cache's 64 blocks") as refused:
        server.complete([5] * 3000, stream=True)
    assert refused.value.code == "context_length_exceeded"
    server.actor.learn("x" * 20)
    turnstile = Turnstile(server.actor, 8)  # the prompt's passes
    stream = server.complete([5] * 2040, stream=True)
    turnstile.allow()
    with pytest.raises(openai.APIError, match="more than the KV cache's 64 blocks") as failed:
        list(stream)
    assert failed.value.code == "generation_failed"
    assert server.complete().choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_too_long_for_the_kv_cache_gets_the_words_that_agents_look_for(server, stream):
    body = {"model": "any", "max_tokens": 1, "stream": stream, "messages": [{"role": "user", "content": "~" * 3000}]}
    status, answer = server.call("/v1/messages", body)
    assert status == 400
    assert re.match("prompt is too long: .* the KV cache's 64 blocks", answer["error"]["message"])


def test_a_failed_step_ends_the_guilty_request_and_the_others_go_on(server, caplog):
    line = "The quick brown fox jumps over the lazy dog"
    server.actor.learn(line)
    turnstile, script = Turnstile(server.actor, 1), server.actor.script

    def failing(tokens):
        if tokens == [7, 7, 7]:
            raise MemoryError("a private detail")
        return script(tokens)

    server.actor.script = failing
    with ThreadPoolExecutor() as pool:
        good = pool.submit(server.complete, max_tokens=100)
        until(lambda: turnstile.reached == 2)
        bad = pool.submit(server.call, "/v1/completions", {"prompt": [7, 7, 7]})
        until(lambda: server.metric("requests_waiting") == 1)
        turnstile.allow()
    assert good.result().choices[0].text == line
    assert bad.result()[0] == 500 and "private" not in str(bad.result()) and "private" in caplog.text
    assert server.call("/health")[0] == 200
    until(lambda: server.metric("requests_total", outcome="failed") == 1)
    assert not server.metric("requests_total", outcome="cancelled")


def test_health_fails_while_the_device_does(server, monkeypatch):
    def broken(tokens):
        raise RuntimeError("the device is lost")

    monkeypatch.setattr("relume.server.engine_loop._SECONDS_BETWEEN_PROBES", 0.01)
    script, server.actor.script = server.actor.script, broken
    assert server.call("/v1/completions", {"prompt": [7]})[0] == 500
    until(lambda: server.call("/health")[0] == 503)
    server.actor.script = script
    until(lambda: server.call("/health")[0] == 200)


def test_sigterm_lets_a_short_answer_finish_and_ends_a_long_one_with_an_error(tmp_path):
    model = tiny_model("llama", max_position_embeddings=2**17).save(tmp_path / "model")
    with serving(model, "--grace", "2") as server, ThreadPoolExecutor() as pool:
        endless = {"max_tokens": 10**5, "extra_body": {"ignore_eos": True}}
        whole, long = pool.submit(server.complete, **endless), server.complete(**endless, stream=True)
        until(lambda: server.metric("requests_running") == 2)
        short = server.complete(stream=True, **endless | {"max_tokens": 50})
        server.process.terminate()
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="shutting down"):
            list(long)
        assert whole.exception().status_code == 503
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log.read_text()
