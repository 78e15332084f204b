"""Embedders and rerankers in the server, alone and beside a chat model."""

import shutil
import threading

import numpy as np
import ollama
import openai
import pytest

from relume import Adapter, AdapterConfig, ConfigError
from relume.engine.pooling_engine import PoolingEngine
from relume.runtime.properties import Properties, read_properties
from relume.server.app import Service
from relume.server.listing import find_places, several_models
from relume.server.loading import load_for_own_task
from tests.support.adapters import random_modules, save_peft
from tests.support.ollama_client import client_of
from tests.support.retrieval_models import MAX_LENGTH, WIDTH, TinyEmbedder, TinyReranker
from tests.support.server import HELLO, running, serving, until
from tests.support.tiny_models import tiny_model

TEXTS = ["the sky is blue", "a", "grass is green in may"]
LONG = "abc " * MAX_LENGTH


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def embedder(folder):
    return TinyEmbedder(folder / "embedder")


@pytest.fixture(scope="module")
def reranker(folder):
    return TinyReranker(folder / "reranker")


def service_of(*paths, queue_bytes=2**31, pooling=None):
    listed = several_models(find_places(list(map(str, paths))), Properties(pooling=pooling))
    return Service(listed, "key", 8, queue_bytes, 2**30)


@pytest.fixture(scope="module")
def server(folder, embedder, reranker, tiny_llama):
    shutil.copytree(tiny_llama, folder / "talker")
    with running(service_of(folder), "key") as server:
        yield server
        server.until_idle()


def embed(server, given, **fields):
    """The client asks for base64, which its own types forbid."""
    answer = server.lenient.embeddings.create(model="any", input=given, **fields)
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return [each.embedding for each in answer.data]


def rank(server, path="/v1/rerank", **fields):
    status, answer = server.call(path, {"query": "sky", "documents": TEXTS} | fields)
    assert status == 200, answer
    return answer["results"]


def test_every_form_of_input_and_output_gives_the_same_bits(server, embedder):
    answer = server.client.embeddings.create(model="embedder", input=TEXTS, encoding_format="float")
    vectors, ids = [each.embedding for each in answer.data], embedder.tokenizer(TEXTS).input_ids
    embedder.assert_embeds(vectors, TEXTS)
    assert (answer.model, answer.usage.prompt_tokens) == ("embedder", sum(map(len, ids)))
    assert embed(server, TEXTS) == embed(server, ids) == vectors
    assert embed(server, TEXTS[2]) == embed(server, ids[2]) == vectors[2:]
    assert server.call("/tokenize", {"model": "embedder", "prompt": TEXTS[0]})[1]["tokens"] == ids[0]
    client = client_of(server)
    answer = client.embed("embedder:latest", TEXTS)
    assert (answer.embeddings, answer.prompt_eval_count) == (vectors, sum(map(len, ids)))
    assert client.embed("any", TEXTS[0]).embeddings == [client.embeddings("any", TEXTS[0]).embedding] == vectors[:1]


def test_dimensions_and_prompts(server, embedder):
    embedder.assert_embeds(embed(server, TEXTS, dimensions=8), TEXTS, dimensions=8)
    embedder.assert_embeds(client_of(server).embed("any", TEXTS, dimensions=8).embeddings, TEXTS, dimensions=8)
    embedder.assert_embeds(embed(server, "sky", extra_body={"input_type": "query"}), ["q: sky"])
    embedder.assert_embeds(embed(server, "sky", extra_body={"input_type": "passage"}), ["d: sky"])


def test_input_type_is_named_as_ignored_if_the_model_has_no_prompts(embedder, tmp_path):
    plain = shutil.copytree(embedder.path, tmp_path / "plain")
    (plain / "config_sentence_transformers.json").unlink()
    with running(service_of(embedder.path, plain), "key") as server:
        for model, ignored in {"embedder": None, "plain": "input_type"}.items():
            create = server.lenient.embeddings.with_raw_response.create
            answer = create(model=model, input="sky", extra_body={"input_type": "query"})
            assert answer.headers.get("x-relume-ignored") == ignored


def test_a_long_text_is_cut_only_on_request(server, embedder):
    client = client_of(server)
    with pytest.raises(openai.BadRequestError, match=rf"input\[1\].*maximum is {MAX_LENGTH}") as refusal:
        embed(server, ["a", LONG])
    assert refusal.value.code == "context_length_exceeded"
    for call in (client.embed, client.embeddings):
        with pytest.raises(ollama.ResponseError, match="--truncate-inputs"):
            call("any", LONG)
    embedder.assert_embeds(embed(server, LONG, extra_body={"truncate": True}), [LONG])
    embedder.assert_embeds(client.embed("any", LONG, truncate=True).embeddings, [LONG])


def test_ranking(server, reranker):
    scores = [reranker.score("sky", text) for text in TEXTS]
    results = rank(server)
    assert [each["index"] for each in results] == np.argsort(scores)[::-1].tolist()
    for each in results:
        assert each["relevance_score"] == pytest.approx(scores[each["index"]], abs=1e-3)
        assert each["document"] == {"text": TEXTS[each["index"]]}
    assert rank(server, "/rerank", documents=[{"text": text} for text in TEXTS], top_n=2) == results[:2]
    bare = [{key: each[key] for key in ("index", "relevance_score")} for each in results]
    assert rank(server, "/v2/rerank") == rank(server, return_documents=False) == bare
    assert rank(server, documents=[]) == []
    for fields, read in [({"truncate": True}, LONG), ({"max_tokens_per_doc": 5}, "abc ab")]:
        [result] = rank(server, documents=[LONG], **fields)
        assert result["relevance_score"] == pytest.approx(reranker.score("sky", read), abs=1e-3)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": []}, "input is empty"),
        ("/v1/embeddings", {"input": [[2, 3], []]}, "input[1]: it is empty"),
        ("/v1/embeddings", {"input": [2, 9906, 3]}, "outside the vocabulary"),
        ("/v1/embeddings", {"input": [7, 8]}, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": [2, 3], "input_type": "query"}, "take no prompt"),
        ("/v1/embeddings", {"input": "a", "dimensions": WIDTH + 1}, f"vectors have {WIDTH}"),
        ("/v1/embeddings", {"input": "a", "dimension": 8}, "did you mean dimensions"),
        ("/v1/embeddings", {"input": "a", "normalize": False}, "not supported"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "at most 2048"),
        ("/v1/embeddings", {"input": ["a" * 2**20] * 3, "truncate": True}, "limit is 2,097,152"),
        ("/v1/embeddings", {"input": "a", "model": "talker"}, "not for embeddings; this server has embedder for"),
        ("/api/embed", {"input": "a", "model": "reranker"}, "a model for reranking, not for embeddings"),
        ("/api/embeddings", {"input": "a"}, "input is not supported"),
        ("/v1/rerank", {"query": "a", "documents": ["a", LONG]}, "documents[1] with the query"),
        ("/v1/rerank", {"query": "a", "documents": [{"title": "a"}]}, "documents[0].text is missing"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "top_n": 0}, "top_n"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "model": "embedder"}, "not for reranking"),
        ("/v1/chat/completions", {"messages": HELLO, "model": "embedder"}, "not for text generation"),
        ("/api/generate", {"prompt": "a", "system": "b", "model": "embedder"}, "not for text generation"),
    ],
)
def test_refusals(server, path, body, message):
    status, answer = server.call(path, body)
    assert status == 400
    assert message in str(answer)
    assert server.call(path, body, headers={})[0] == 401


def test_the_only_model_for_a_task_needs_no_name(server):
    assert server.chat(max_tokens=1).model == "talker"
    listed = {each["id"]: each["capabilities"] for each in server.call("/v1/models")[1]["data"]}
    assert (listed["embedder"], listed["reranker"]) == (["embedding"], ["rerank"])
    shown = client_of(server).show("embedder")
    assert (shown.capabilities, shown.modelinfo["bert.embedding_length"]) == (["embedding"], WIDTH)


def test_ollama_loads_and_unloads_without_a_text(server):
    client = client_of(server)
    assert client.embed("embedder").embeddings == []
    assert server.metric("model_loaded", model="embedder") == 1
    client.embed("embedder", keep_alive=0)
    until(lambda: not server.metric("model_loaded", model="embedder"))


def test_two_embedders_need_a_name_and_vectors_need_memory(embedder, tmp_path):
    other = shutil.copytree(embedder.path, tmp_path / "other")
    with running(service_of(embedder.path, other, queue_bytes=2**22), "key") as server:
        with pytest.raises(openai.NotFoundError, match="this server has embedder, other"):
            embed(server, "a")
        with pytest.raises(openai.BadRequestError, match="no model for text generation"):
            server.chat()
        status, answer = server.call("/v1/embeddings", {"model": "other", "input": ["a"] * 2048})
        assert (status, "with its vectors" in str(answer)) == (413, True)


def test_a_large_request_lets_a_small_one_pass_and_ends_when_its_client_leaves(server, monkeypatch):
    steps, step = threading.Semaphore(0), PoolingEngine.step
    monkeypatch.setattr(PoolingEngine, "step", lambda engine: (steps.acquire(timeout=30), step(engine)))
    cancelled = server.metric("requests_total", outcome="cancelled")
    large = server.send("/v1/embeddings", {"input": ["a" * 40] * 200})
    until(lambda: server.metric("requests_waiting") == 200)
    small = server.send("/v1/embeddings", {"input": "a"})
    until(lambda: server.metric("requests_waiting") == 201)
    steps.release()
    assert small.getresponse().status == 200
    small.close()
    large.close()
    until(lambda: server.metric("errors_total", status="499"))
    steps.release(100)
    server.until_idle()
    assert server.metric("requests_total", outcome="cancelled") - cancelled > 150


def test_an_embedder_takes_no_adapter(embedder, tmp_path):
    adapters = AdapterConfig(Adapter(save_peft(tmp_path, random_modules(tiny_model()))))
    with pytest.raises(ConfigError, match="adapters are for models that generate"):
        load_for_own_task(embedder.path, Properties(adapters=adapters))


@pytest.mark.parametrize(
    "keywords",
    [
        {"chat_template": "{{ messages }}"},
        {"mtp": True},
        {"max_context": 16},
        {"kv_cache_type": "u8"},
        {"max_image_tokens": 16},
    ],
)
def test_a_lone_embedder_refuses_what_is_for_generating(embedder, keywords):
    [name] = keywords
    with pytest.raises(ConfigError, match=f"--{name.replace('_', '-')} is for a model that generates text"):
        load_for_own_task(embedder.path, read_properties((), (), keywords))


def test_the_operators_pooling_is_the_embedders_alone(embedder, reranker, tmp_path):
    path = shutil.copytree(embedder.path, tmp_path / "wide")
    (path / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true, "pooling_mode_max_tokens": true}')
    with running(service_of(path, reranker.path, pooling="lasttoken"), "key") as server:
        embedder.assert_embeds(embed(server, TEXTS), TEXTS, pooled=slice(-1, None))
        assert client_of(server).show("wide").modelinfo["bert.embedding_length"] == WIDTH
        assert server.call("/v1/embeddings", {"input": "a", "dimensions": WIDTH + 1})[0] == 400
        [result] = rank(server, documents=["a"])
        assert result["relevance_score"] == pytest.approx(reranker.score("sky", "a"), abs=1e-3)


def test_pooling_needs_one_embedder(embedder, reranker, tiny_llama, tmp_path):
    for path in (reranker.path, tiny_llama):
        with pytest.raises(ConfigError, match="--pooling is for an embedder"):
            load_for_own_task(path, Properties(pooling="mean"))
    other = shutil.copytree(embedder.path, tmp_path / "other")
    for count, paths in {0: (reranker.path, tiny_llama), 2: (embedder.path, other)}.items():
        with pytest.raises(ConfigError, match=f"--pooling goes with one embedder, not with {count}"):
            service_of(*paths, pooling="mean")


def test_a_lone_embedder_whose_operator_cuts_long_texts_and_chooses_the_pooling(embedder):
    with serving(embedder.path, "--truncate-inputs", "--pooling", "cls") as server:
        embedder.assert_embeds(client_of(server).embed("any", LONG).embeddings, [LONG], pooled=slice(1))
        assert server.call("/api/embed", {"input": LONG, "truncate": False})[0] == 400
        with pytest.raises(openai.BadRequestError, match="is a model for embeddings, not for text generation"):
            server.chat()
