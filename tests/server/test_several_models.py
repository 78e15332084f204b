"""Several models behind one server: found, chosen by name, loaded on first use and unloaded to make room."""

import gc
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from relume import ConfigError, ModelError
from relume.loading.options import LoadOptions
from relume.runtime.properties import Properties
from relume.server import limits
from relume.server.app import Service
from relume.server.cards import ModelCard
from relume.server.catalog import Listed
from relume.server.listing import Place, find_places, several_models
from tests.support.server import Actor, core_of, make_tokenizer, running, serving, until
from tests.support.tiny_models import tiny_model


class Troupe:
    """Scripted models of one byte each, which answer with their names."""

    def __init__(self, tokenizer):
        self.tokenizer, self.loads = tokenizer, []
        self.may_load, self.may_step = threading.Event(), threading.Event()
        self.may_load.set()
        self.may_step.set()
        self.actors = {}

    def listed(self, name):
        def load():
            assert self.may_load.wait(60)
            self.loads.append(name)
            if name == "broken":
                raise ModelError("/private/broken.gguf is cut off")
            actor = Actor(self.tokenizer)
            actor.learn(name)
            script, self.actors[name] = actor.script, weakref.ref(actor)
            actor.script = lambda tokens: self.may_step.wait(60) and script(tokens)
            return core_of(actor)

        return Listed(ModelCard(name, 4096), load, memory=1)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@contextmanager
def troupe_server(tokenizer, room):
    troupe = Troupe(tokenizer)
    listed = [troupe.listed(name) for name in ("a", "b", "C.gguf", "broken")]
    with running(Service(listed, None, 8, 2**30, room)) as server:
        try:
            yield server, troupe
        finally:
            troupe.may_load.set()
            troupe.may_step.set()
        server.until_idle()


def say(server, model):
    status, body = server.call("/v1/completions", {"model": model, "prompt": "Hi", "temperature": 0})
    return body["choices"][0]["text"] if status == 200 else (status, body["error"]["message"])


def test_no_get_loads_a_model_since_any_page_can_cause_one_without_naming_its_origin(tokenizer):
    with troupe_server(tokenizer, room=1) as (server, troupe):
        paths = [route.path.replace("{name:path}", "a") for route in server.service.routes if route.method == "GET"]
        statuses = {path: server.call(path + "?model=a")[0] for path in paths if "{" not in path}
        assert set(statuses.values()) == {200} and {"/tokenizer_info", "/v1/models/"} < set(statuses)
        assert not troupe.loads


def loaded(server):
    return [model.id for model in server.client.models.list() if model.loaded]


def test_models_load_on_first_use_and_the_least_recently_used_leaves(tokenizer):
    with troupe_server(tokenizer, room=2) as (server, troupe):
        assert loaded(server) == [] and server.call("/health")[0] == 200
        assert [say(server, name) for name in ("a", "b", "a", "c:latest")] == ["a", "b", "a", "C.gguf"]
        assert (troupe.loads, loaded(server)) == (["a", "b", "C.gguf"], ["a", "C.gguf"])
        assert [server.metric("model_loaded", model=name) for name in "ab"] == [1, 0]
        gc.collect()
        assert troupe.actors["b"]() is None
        assert say(server, "b") == "b" and loaded(server) == ["b", "C.gguf"]


def test_a_request_can_name_only_what_is_listed(tokenizer, tiny_llama):
    with troupe_server(tokenizer, room=2) as (server, troupe):
        for name in (str(tiny_llama), "owner/name", "../a"):
            status, message = say(server, name)
            assert status == 404 and "has a, b, C.gguf" in message
        assert say(server, "") == (400, "model is missing; give one of a, b, C.gguf, broken")
        assert troupe.loads == []


def test_a_model_that_cannot_load_fails_its_own_requests_alone(tokenizer, caplog):
    with troupe_server(tokenizer, room=2) as (server, troupe):
        for _ in range(2):
            assert say(server, "broken") == (500, "broken could not be loaded; the server's log has the cause")
        assert troupe.loads == ["broken"] * 2 and "is cut off" in caplog.text
        assert say(server, "a") == "a" and server.call("/health")[0] == 200


def test_a_busy_model_finishes_its_answers_and_then_gives_way(tokenizer):
    with troupe_server(tokenizer, room=1) as (server, troupe), ThreadPoolExecutor() as pool:
        catalog = server.service.catalog
        troupe.may_step.clear()
        first = pool.submit(say, server, "a")
        until(lambda: server.metric("requests_waiting"))
        second = pool.submit(say, server, "b")
        until(lambda: not catalog.is_ready("a"))
        third = pool.submit(say, server, "a")  # it must not keep b waiting
        until(lambda: len(catalog._wanted) == 2)
        assert troupe.loads == ["a"]
        troupe.may_step.set()
        assert [each.result() for each in (first, second, third)] == ["a", "b", "a"]
        assert troupe.loads == ["a", "b", "a"]


def test_a_busy_model_stays_if_the_client_that_needed_its_room_leaves(tokenizer):
    with troupe_server(tokenizer, room=1) as (server, troupe), ThreadPoolExecutor() as pool:
        troupe.may_step.clear()
        first = pool.submit(say, server, "a")
        until(lambda: server.metric("requests_waiting"))
        impatient = server.send("/v1/completions", {"model": "b", "prompt": "Hi"})
        until(lambda: not server.service.catalog.is_ready("a"))
        impatient.close()
        until(lambda: server.service.catalog.is_ready("a"))
        troupe.may_step.set()
        assert first.result() == "a" and troupe.loads == ["a"]


def test_a_lone_model_that_a_client_unloads_comes_back(tiny_llama):
    with serving(tiny_llama) as server:
        before = say(server, "any")
        assert server.call("/api/generate", {"model": "any", "keep_alive": 0})[0] == 200
        until(lambda: not loaded(server))
        assert server.call("/health")[0] == 200 and say(server, "any") == before


def test_a_slow_load_holds_up_no_other_model_and_times_nobody_out(tokenizer, monkeypatch):
    with troupe_server(tokenizer, room=2) as (server, troupe):
        assert say(server, "a") == "a"
        monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
        troupe.may_load.clear()
        connection = server.send("/v1/completions", {"model": "b", "prompt": "Hi", "temperature": 0, "stream": True})
        response = connection.getresponse()
        assert response.readline() == b": keep-alive\n"
        until(lambda: [each.deadline for each in server.service.exchanges._exchanges] == [float("inf")])
        assert say(server, "a") == "a"
        troupe.may_load.set()
        assert b'"text":"b"' in response.read()
        connection.close()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_llama):
    folder, model = tmp_path_factory.mktemp("models"), tiny_model("llama")
    shutil.copytree(tiny_llama, folder / "checkpoint")
    (folder / "maker/repository").mkdir(parents=True)
    for name in ("one.gguf", "maker/repository/one.gguf"):
        model.save_gguf(folder / name)
    for name in ("cut-off.gguf", "._one.gguf", "mmproj-other.gguf", "notes.txt"):
        (folder / name).write_bytes(b"GGUF")
    return folder


def test_a_folder_stands_for_the_models_in_it(folder, caplog):
    listed = several_models(find_places([str(folder)]), Properties(LoadOptions(max_context=10**6)))
    assert [each.card.name for each in listed] == ["one.gguf", "checkpoint", "maker/repository/one.gguf"]
    assert not any(each.is_default for each in listed) and "cut-off.gguf is left out" in caplog.text
    core = listed[0].load()  # a limit above its context is none
    assert (core.context_length, core.tokenizer.chat_template) == (
        listed[0].card.context_length,
        listed[0].card.chat_template,
    )
    core.engine.close()


def test_a_folder_that_is_one_model_to_the_other_commands_still_serves_it_under_any_name(folder, tmp_path):
    for lone in (folder / "checkpoint", folder / "maker/repository", tmp_path):
        assert find_places([str(lone)]) == [Place(str(lone))]
    (tmp_path / "top.gguf").symlink_to(folder / "one.gguf")
    (tmp_path / "original").symlink_to(folder / "checkpoint")
    assert [place[1:] for place in find_places([str(tmp_path)])] == [("top.gguf", True), ("original", False)]


def test_a_named_model_that_cannot_be_served_stops_the_start(folder):
    def start(*names):
        return several_models(find_places([str(folder / name) for name in names]), Properties())

    with pytest.raises(ModelError, match=r"cut-off\.gguf"):
        start("one.gguf", "cut-off.gguf")
    with pytest.raises(ConfigError, match=r"two models are called one\.gguf"):
        start("one.gguf", "maker/repository/one.gguf")


def test_the_command_serves_two_models_in_turn_with_the_same_answers(folder):
    flags = "--model-memory", "0", "--max-context", "128", "--allow-origin", "http://localhost:3000"
    with serving(folder / "one.gguf", folder / "checkpoint", *flags) as server:
        answers = [say(server, name) for name in ("one", "checkpoint") * 2]
        assert answers[:2] == answers[2:] and all(isinstance(answer, str) for answer in answers)
        assert loaded(server) == ["checkpoint"]
        assert server.client.models.retrieve("one.gguf").max_model_len == 128
        statuses = [server.call("/v1/models", headers={"Origin": f"http://localhost:{port}"})[0] for port in (3000, 1)]
        assert statuses == [200, 403]
