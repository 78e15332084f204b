"""Servers to test against, all on loopback: a real process, or a thread over a model that follows a script."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import uvicorn
from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer as LibraryTokenizer

import relume
from relume.runtime.core import Core
from relume.runtime.properties import Properties
from relume.server.app import Service
from relume.server.cards import ModelCard
from relume.server.catalog import Listed
from relume.server.connection import Connection
from tests.support.fake_engine import FakeModel
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, EOS_ID, write_hf_tokenizer

HELLO = [{"role": "user", "content": "Hello there"}]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


class Server:
    def __init__(self, port, api_key=None):
        self.port, self.url, self.api_key = port, f"http://127.0.0.1:{port}", api_key
        # Strict: every response must validate against the client's own types.
        self.client = OpenAI(
            base_url=self.url + "/v1",
            api_key=api_key or "none",
            max_retries=0,
            timeout=60,
            _strict_response_validation=True,
        )
        self.lenient = OpenAI(base_url=self.url + "/v1", api_key=api_key or "none", max_retries=0, timeout=60)

    def chat(self, messages=HELLO, **fields):
        return self.client.chat.completions.create(model="any", messages=messages, **fields)

    def complete(self, prompt="Hello there", **fields):
        """The client's types forbid the nulls that OpenAI itself sends in streams and for an echo's first token."""
        client = self.lenient if fields.get("stream") or fields.get("echo") else self.client
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return client.completions.create(model="any", prompt=prompt, **fields)

    def send(self, path, body=None, headers=None):
        """Returns the connection, with the response unread."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {"Authorization": f"Bearer {self.api_key}"} if headers is None else headers
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, headers=None):
        connection = self.send(path, body, headers)
        try:
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.headers["content-type"] else text
        finally:
            connection.close()

    def exchange(self, path, body):
        """The status and the text, whatever its type."""
        with closing(self.send(path, body)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def samples(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        samples = (sample for family in families for sample in family.samples if sample.name == "relume_" + name)
        return [sample.value for sample in samples if labels.items() <= sample.labels.items()]

    def metric(self, name, **labels):
        return sum(self.samples(name, **labels))

    def until_idle(self):
        held = "requests_running", "requests_waiting", "kv_cache_usage_ratio", "queue_memory_bytes"
        until(lambda: not any(map(self.metric, held)))


@contextmanager
def serving(model, *flags, api_key=None, env=None):
    """`relume serve` in a process of its own."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as errors:
        command = [sys.executable, "-m", "relume", "serve", model, "--port", "0", "--threads", "1"]
        command += ["--cache-dir", Path(folder, "cache"), *flags, *(["--api-key", api_key] if api_key else [])]
        process = subprocess.Popen(command, stderr=errors, env=env)

        def ready():
            assert process.poll() is None, log.read_text()
            return re.search(r"at http://127.0.0.1:(\d+)\n", log.read_text())

        try:
            server = Server(int(until(ready, seconds=180)[1]), api_key)
            server.process, server.log = process, log
            yield server
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


def make_tokenizer(folder, template=CHAT_TEMPLATE, added=(), control=()):
    write_hf_tokenizer(folder)
    library = LibraryTokenizer.from_file(str(folder / "tokenizer.json"))
    library.add_tokens(list(added))
    library.add_special_tokens(list(control))
    library.save(str(folder / "tokenizer.json"))
    tokenizer = relume.Tokenizer(folder)
    tokenizer.set_chat_template(template)
    return tokenizer


class Actor(FakeModel):
    """Wants to answer with its line, and then to stop. Where it may not, it takes the first of `]}"` that it may."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer.vocab_size, context=4096, script=self._logits, tokenizer=tokenizer)
        self.generation_defaults, self.source = {"eos_token_id": [EOS_ID]}, None
        self._closers = [EOS_ID, *(tokenizer.encode_ids(text)[0] for text in ']}"')]
        self.learn("")

    def learn(self, line):
        self._line, self.prompt = self.tokenizer.encode_ids(line), None

    def block_bytes(self, group, block_size):
        return 1024

    def _logits(self, tokens):
        self.prompt = self.prompt or tokens
        said, logits = tokens[len(self.prompt) :], np.zeros(self.vocab_size, np.float32)
        logits[self._closers] = 160, 120, 80, 40
        if said == self._line[: len(said)] and len(said) < len(self._line):
            logits[self._line[len(said)]] = 200
        return logits


def core_of(actor):
    return Core(actor, Properties(scheduler_config=relume.SchedulerConfig(num_kv_blocks=64), graph_cache_capacity=0))


@contextmanager
def scripted(tokenizer, api_key=None, max_queue=8, queue_bytes=2**31):
    """The application over an `Actor`, which the server has as `actor`."""
    actor = Actor(tokenizer)
    with hosting(core_of(actor), api_key, max_queue, queue_bytes) as server:
        server.actor = actor
        yield server


def lone(core, **card):
    card = ModelCard(core.name, core.context_length, core.tokenizer.chat_template, **card)
    return Listed(card, lambda: core, is_default=True)


@contextmanager
def hosting(core, api_key=None, max_queue=8, queue_bytes=2**31, **card):
    """The application in a thread of this process. `card` is what it says of the model."""
    with running(Service([lone(core, **card)], api_key, max_queue, queue_bytes), api_key) as server:
        server.core = core
        yield server


@contextmanager
def running(service, api_key=None):
    runner = uvicorn.Server(uvicorn.Config(service.app, lifespan="off", ws="none", http=Connection, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=runner.run, args=([listener],), daemon=True)
        thread.start()
        server = Server(listener.getsockname()[1], api_key)
        server.service = service
        try:
            yield server
        finally:
            runner.should_exit = runner.force_exit = True
            thread.join(10)
            service.close()
