"""Listing, loading and choosing models; the routes that Relume lacks; the key."""

import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import ollama
import pytest
from safetensors import safe_open

from relume.server import limits
from relume.server.app import Service
from relume.server.cards import ModelCard
from relume.server.catalog import Listed
from tests.support.ollama_client import client_of
from tests.support.server import HELLO, Actor, core_of, make_tokenizer, running, until


@contextmanager
def several(folder):
    """Scripted models, which answer with their names."""
    tokenizer, may_load = make_tokenizer(folder), threading.Event()

    def listed(name):
        def load():
            assert may_load.wait(60)
            actor = Actor(tokenizer)
            actor.learn(name)
            return core_of(actor)

        return Listed(ModelCard(name, 4096, tokenizer.chat_template, architecture="llama"), load)

    with running(Service([listed(name) for name in ("a", "a.gguf", "b:1b")], None, 8, 2**30)) as server:
        try:
            yield client_of(server), may_load
        finally:
            may_load.set()


def test_models_are_shown_unloaded_and_chosen_by_name(tmp_path):
    with several(tmp_path) as (client, may_load):
        listed = client.list().models
        assert [each.model for each in listed] == ["a:latest", "a.gguf:latest", "b:1b"]
        assert len({each.digest for each in listed}) == 3
        assert client.show("b:1b").modelinfo["llama.context_length"] == 4096
        assert client.generate("a", keep_alive=0).done_reason == "unload"
        with pytest.raises(ollama.ResponseError, match="does not support thinking"):
            client.chat("a", HELLO, think=True)
        assert client.ps().models == []

        may_load.set()
        assert client.generate("a").done_reason == client.chat("b:1b", keep_alive=-1).done_reason == "load"
        assert [each.model for each in client.ps().models] == ["a:latest", "b:1b"]
        for name, own in (("a", "a"), ("a:latest", "a"), ("a.gguf:latest", "a.gguf"), ("b:1b", "b:1b")):
            assert client.chat(name, HELLO).message.content == own
        for ask in (client.show, client.generate, lambda name: client.chat(name, HELLO)):
            with pytest.raises(ollama.ResponseError, match=r"not found; this server has a, a.gguf, b:1b.*404"):
                ask("b:7b")
        assert client.chat("a", keep_alive="0s").done_reason == "unload"
        until(lambda: [each.model for each in client.ps().models] == ["a.gguf:latest", "b:1b"])
        assert client.chat("a", HELLO).message.content == "a"


def test_streams_stay_alive_while_their_model_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    with several(tmp_path) as (client, may_load):
        chat, text = client.chat("a", HELLO, stream=True), client.generate("b:1b", "Hi", stream=True)
        assert (next(chat).message.content, next(text).response) == ("", "")
        may_load.set()
        assert "".join(piece.message.content for piece in chat) == "a"
        assert "".join(piece.response for piece in text) == "b:1b"


def test_a_real_model_is_described(server, tiny_llama):
    client = client_of(server)
    (listed,), (loaded,), shown = client.list().models, client.ps().models, client.show("any")
    assert listed.model == loaded.model == f"{tiny_llama.name}:latest" and listed.details == shown.details
    assert (loaded.context_length, loaded.size_vram) == (512, 0) and loaded.size > 0
    assert (shown.details.family, shown.details.format) == ("llama", "safetensors")
    assert shown.capabilities == ["completion", "tools"] and shown.parameters == "num_ctx 512"
    assert shown.modelinfo[shown.modelinfo["general.architecture"] + ".context_length"] == 512
    with safe_open(tiny_llama / "model.safetensors", "numpy") as file:
        tensors = map(file.get_tensor, file.keys())
        assert shown.modelinfo["general.parameter_count"] == sum(each.size for each in tensors if each.ndim == 2)
    as_go = {"model": "", "name": listed.model, "system": "", "template": "", "verbose": False, "options": None}
    assert server.call("/api/show", as_go)[1]["model_info"] == shown.modelinfo


def test_the_probes_of_editors(server):
    version = server.call("/api/version")[1]["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)  # what VS Code's Copilot asks for
    for path, headers in (("/", {}), ("/api/tags", {"Authorization": f"Bearer {server.api_key}"})):
        with closing(HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
            connection.request("HEAD", path, headers=headers)
            assert connection.getresponse().status == 200


def test_what_relume_lacks_says_so(stage):
    client = client_of(stage)
    for words, ask in (
        ("cannot pull", lambda: list(client.pull("any", stream=True))),
        ("cannot push", lambda: client.push("any")),
        ("cannot create", lambda: client.create("new", from_="any")),
        ("cannot copy", lambda: client.copy("any", "new")),
        ("cannot delete", lambda: client.delete("any")),
    ):
        with pytest.raises(ollama.ResponseError, match=f"{words}.*501"):
            ask()
    assert stage.call("/api/status") == (404, {"error": "Relume has no route '/api/status'"})


def test_the_key_guards_every_route(server):
    for path in ("/api/chat", "/api/generate", "/api/show", "/api/embed", "/api/tags", "/api/ps"):
        status, body = server.call(path, None if path in ("/api/tags", "/api/ps") else {}, headers={})
        assert status == 401 and "API key" in body["error"]
    with pytest.raises(ollama.ResponseError, match=r"API key is missing or wrong.*401"):
        list(client_of(server, "wrong").chat("any", HELLO, stream=True))
