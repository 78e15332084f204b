"""The two retrieval pipelines: whose settings count, limits, errors, and the engine under them."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from relume import ConfigError, InputError, ModelError, RelumeError, TextEmbeddingPipeline, TextRerankPipeline
from relume.engine.pooling_engine import STEP_TOKENS
from relume.models.encoder import Encoder
from relume.runtime.properties import Properties
from relume.runtime.retriever import Retriever
from tests.support.tiny_encoders import WIDTH, run, save_folder, tiny_encoder, unit

TEXT = "why is the sky blue?"  # 18 tokens
MEAN = ("Pooling", {"pooling_mode_mean_tokens": True})
CLOSE = {"rtol": 0, "atol": 5e-3}


def rows(text=TEXT):
    return run(tiny_encoder("bert"), text)


def folder_with(path, *modules, **files):
    return save_folder(tiny_encoder("bert"), path, modules, **files)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    prompts = {"prompts": {"query": "q: ", "document": "", "passage": "p: "}}
    files = {"sentence_bert_config": {"max_seq_length": 24}, "config_sentence_transformers": prompts}
    return folder_with(tmp_path_factory.mktemp("embedder"), MEAN, ("Normalize", {}), **files)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return save_folder(tiny_encoder("bert", labels=1), tmp_path_factory.mktemp("reranker"))


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, lambda x: np.r_[x.max(0), x.mean(0)]),
        ({"pooling_mode": ["lasttoken", "cls"]}, lambda x: np.r_[x[-1], x[0]]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda x: x.mean(0) * 18**0.5),
        ({"pooling_mode": "weightedmean"}, lambda x: np.average(x, 0, np.arange(1, 19))),
    ],
)
def test_pooling_in_both_layouts(tmp_path, config, pool):
    found = TextEmbeddingPipeline(folder_with(tmp_path, ("Pooling", config))).embed_query(TEXT)
    np.testing.assert_allclose(found, pool(rows()), **CLOSE)


def test_a_dense_layer_has_tanh_unless_it_says_otherwise(tmp_path):
    weight, bias = np.split(np.random.default_rng(0).normal(0, 0.1, (5, WIDTH + 1)).astype(np.float32), [WIDTH], 1)
    dense = ("Dense", {"out_features": 5}, {"linear.weight": weight.copy(), "linear.bias": bias.ravel().copy()})
    found = TextEmbeddingPipeline(folder_with(tmp_path, MEAN, dense)).embed_query(TEXT)
    np.testing.assert_allclose(found, np.tanh(weight @ rows().mean(0) + bias.ravel()), **CLOSE)
    (tmp_path / "2_Dense/model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"lacks '2_Dense/model\.safetensors'"):
        TextEmbeddingPipeline(tmp_path)


def test_a_module_that_relume_lacks_is_named(tmp_path):
    with pytest.raises(ModelError, match="SpladePooling"):
        TextEmbeddingPipeline(folder_with(tmp_path, ("SpladePooling", {})))


def test_a_models_own_class_is_not_taken_for_its_namesake(tmp_path):
    listing = folder_with(tmp_path, MEAN) / "modules.json"
    listing.write_text(listing.read_text().replace("sentence_transformers.models.Pooling", "custom.Pooling"))
    with pytest.raises(ModelError, match=r"custom\.Pooling"):
        TextEmbeddingPipeline(tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"config_args": {"num_hidden_layers": 1}}, r"config_args\.num_hidden_layers"),
        ({"processor_kwargs": {"truncation_side": "left"}}, "truncation_side"),
        ({"model_args": []}, "an object"),
        ({"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_output"),
        ({"modality_config": {"message": {"method": "forward"}}}, "chat template"),
    ],
)
def test_settings_that_would_change_a_vector_are_refused(tmp_path, settings, cause):
    with pytest.raises(ModelError, match=cause):
        TextEmbeddingPipeline(folder_with(tmp_path, MEAN, sentence_bert_config=settings))


def test_a_reranker_with_a_template_of_its_own_is_refused(tmp_path):
    settings = {"modality_config": {"text": {"method_output_name": "logits"}, "message": {"method": "forward"}}}
    modules = [("LogitScore", {"true_token_id": 1})]
    save_folder(tiny_encoder("qwen3", labels=2), tmp_path, modules, sentence_bert_config=settings)
    (template := tmp_path / "chat_template.jinja").write_text("Is {{ messages[1].content }} relevant?")
    with pytest.raises(ModelError, match="chat template"):
        TextRerankPipeline(tmp_path)
    template.write_text(
        "Judge whether the Document meets the requirements based on the Query and the Instruct provided."
    )
    assert len(TextRerankPipeline(tmp_path).rerank("a", ["b"])) == 1


def test_a_saved_width_and_a_tokenizers_limit_are_followed(tmp_path):
    settings = {"model_args": {"trust_remote_code": True}, "tokenizer_args": {"model_max_length": 18}}
    folder_with(tmp_path, MEAN, sentence_bert_config=settings, config_sentence_transformers={"truncate_dim": 8})
    pipeline, mean = TextEmbeddingPipeline(tmp_path), rows().mean(0)
    np.testing.assert_allclose(pipeline.embed_query(TEXT), mean[:8], **CLOSE)
    np.testing.assert_allclose(TextEmbeddingPipeline(tmp_path, dimensions=9).embed_query(TEXT), mean[:9], **CLOSE)
    with pytest.raises(InputError, match="the maximum is 18"):
        pipeline.embed_query(TEXT + " a")


def test_a_model_with_no_settings_gets_openvinos_and_a_warning(tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "relume"):
        found = TextEmbeddingPipeline(folder_with(tmp_path)).embed_documents([TEXT, TEXT])
    np.testing.assert_allclose(found[0], unit(rows()[0]), **CLOSE)
    assert caplog.text.count("does not say how to pool") == 1


def test_prompts_are_the_models_unless_the_caller_sets_them(embedder):
    own = TextEmbeddingPipeline(embedder)
    config = TextEmbeddingPipeline.Config(query_instruction="", embed_instruction="d: ")
    set_ = TextEmbeddingPipeline(embedder, "CPU", config)
    np.testing.assert_allclose(set_.embed_query(TEXT), unit(rows().mean(0)), **CLOSE)
    assert own.embed_query(TEXT) == set_.embed_query("q: " + TEXT)
    assert own.embed_documents([TEXT]) == [set_.embed_query("p: " + TEXT)]
    assert own.embed([TEXT], "d: ") == set_.embed_documents([TEXT]) == [set_.embed_query("d: " + TEXT)]


def test_a_prompt_may_be_left_out_of_the_pooling(tmp_path):
    pipeline = TextEmbeddingPipeline(folder_with(tmp_path, ("Pooling", {"include_prompt": False})))
    np.testing.assert_allclose(pipeline.embed([TEXT], "q: ")[0], rows("q: " + TEXT)[3:].mean(0), **CLOSE)


def test_dimensions_are_cut_before_normalising(embedder):
    whole = TextEmbeddingPipeline(embedder).embed_query(TEXT)
    np.testing.assert_allclose(TextEmbeddingPipeline(embedder, dimensions=8).embed_query(TEXT), unit(whole[:8]), 1e-6)


def test_a_long_text_is_refused_unless_the_caller_asks_for_a_cut(embedder):
    strict, fitting = TextEmbeddingPipeline(embedder), "a " * 20
    with pytest.raises(InputError, match="text 1: the input has 25 tokens, but the maximum is 24"):
        strict.embed_documents([fitting, fitting + "b"])
    with pytest.raises(InputError, match="has over 280 tokens"):
        strict.embed_query("a " * 10**4)
    with pytest.raises(InputError, match="has 10000003 characters"):
        strict.embed_query("a" * 10**7)  # one unknown word
    with pytest.raises(InputError, match="the maximum is 23"):
        TextEmbeddingPipeline(embedder, max_length=23, truncate=False).embed_query(fitting)
    for options in ({"truncate": True}, {"max_length": 24, "pad_to_max_length": True, "padding_side": "left"}):
        assert TextEmbeddingPipeline(embedder, **options).embed_query("a " * 10**7) == strict.embed_query(fitting)
    longer = TextEmbeddingPipeline(embedder, max_length=99).embed([fitting * 2], "")
    np.testing.assert_allclose(longer[0], unit(rows(fitting * 2).mean(0)), **CLOSE)


def test_newer_layouts_keep_the_limit_with_the_tokenizer(tmp_path):
    with pytest.raises(InputError, match="the maximum is 17"):
        TextEmbeddingPipeline(folder_with(tmp_path, MEAN, tokenizer_config={"model_max_length": 17})).embed_query(TEXT)


def test_special_tokens_in_a_text_are_text(embedder, reranker):
    plain, allowing = TextEmbeddingPipeline(embedder), TextEmbeddingPipeline(embedder, allow_control_tokens=True)
    assert plain.embed_query("a [SEP]") == plain.embed_query("a [ sep ]") != allowing.embed_query("a [SEP]")
    pipeline = TextRerankPipeline(reranker)
    assert pipeline.rerank("a [SEP] b", ["c"]) == pipeline.rerank("a [ sep ] b", ["c"])


def test_reranking_gives_the_best_first_and_cuts_the_longer_text(reranker):
    texts, model = ["one", "two", "three", "four", "one"], tiny_encoder("bert", labels=1)
    expected = np.argsort([-run(model, TEXT, text)[0] for text in texts], kind="stable")
    pipeline = TextRerankPipeline(reranker, "CPU", TextRerankPipeline.Config(max_length=30))
    assert [index for index, _ in pipeline.rerank(TEXT, texts)] == list(expected[:3])
    assert pipeline.rerank("a b", ["c " * 99]) == pipeline.rerank("a b", ["c " * 25])
    assert pipeline.rerank(TEXT, []) == []
    pipeline.start_rerank_async(TEXT, texts)
    assert pipeline.wait_rerank() == pipeline.rerank(TEXT, texts)


def test_calls_in_the_background_and_from_many_threads(embedder):
    pipeline, texts = TextEmbeddingPipeline(embedder), [letter * 9 for letter in "abcdef"]
    pipeline.start_embed_documents_async(texts)
    pipeline.start_embed_query_async(TEXT)
    with pytest.raises(RelumeError, match="call wait_embed_query first"):
        pipeline.start_embed_query_async(TEXT)
    with ThreadPoolExecutor(3) as pool:
        alone = [vector for (vector,) in pool.map(pipeline.embed_documents, [[text] for text in texts])]
    np.testing.assert_allclose(pipeline.wait_embed_documents(), alone, atol=1e-3)
    np.testing.assert_allclose(pipeline.wait_embed_query(), pipeline.embed_query(TEXT), atol=1e-3)
    with pytest.raises(RelumeError, match="nothing to wait for"):
        pipeline.wait_embed_query()
    pipeline.close()
    with pytest.raises(RelumeError, match="closed"):
        pipeline.embed_query(TEXT)


@pytest.mark.parametrize(
    ("options", "texts", "error", "cause"),
    [
        ({"max_length": 401}, [], ConfigError, "takes 1 to 400 tokens"),
        ({"pooling_type": "mean"}, [], ConfigError, "PoolingType"),
        ({"config": TextRerankPipeline.Config()}, [], ConfigError, "TextEmbeddingPipeline.Config"),
        ({"prompt_lookup": True}, [], ConfigError, "prompt_lookup is for pipelines that generate"),
        ({"normalise": True}, [], ConfigError, "did you mean 'normalize'"),
        ({"dimensions": 65}, [TEXT], ConfigError, "from 1 to 64"),
        ({"batch_size": 2}, [TEXT], InputError, "batch_size is 2"),
        ({}, TEXT, InputError, "a list of texts"),
        ({}, [[1, 2]], InputError, "expected a text"),
        ({}, ["\ud800"], InputError, "lone surrogate"),
    ],
)
def test_mistakes_are_named(embedder, options, texts, error, cause):
    with pytest.raises(error, match=cause):
        TextEmbeddingPipeline(embedder, **options).embed_documents(texts)


@pytest.mark.parametrize("kind", [TextEmbeddingPipeline, TextRerankPipeline])
def test_a_model_that_generates_is_refused(tiny_llama, tiny_llama_gguf, kind):
    for model in (tiny_llama, tiny_llama_gguf):
        with pytest.raises(ModelError, match="use LLMPipeline"):
            kind(model)


def test_a_short_call_does_not_wait_for_a_long_one(embedder):
    retriever = Retriever.load(embedder, Properties())
    submission, engine = retriever.embedding(TEXT), retriever.engine
    many = [engine.submit(replace(submission, caller="long")) for _ in range(STEP_TOKENS)]
    short = engine.submit(submission)
    engine.step()
    assert short.done
    assert sum(each.done for each in many) == STEP_TOKENS // 18 - 1
    for request in many:
        request.cancel()
    engine.settle()
    assert not engine.has_unfinished()


def test_a_text_that_breaks_a_step_is_found(embedder, monkeypatch):
    def inputs(encoder, texts, wanted, real=Encoder.inputs):
        if any(len(text.tokens) == 18 for text in texts):
            raise MemoryError
        return real(encoder, texts, wanted)

    monkeypatch.setattr(Encoder, "inputs", inputs)
    retriever = Retriever.load(embedder, Properties())
    requests, blamed = [retriever.engine.submit(retriever.embedding(text)) for text in ("a", TEXT, "b")], []
    while retriever.engine.has_unfinished():
        try:
            retriever.engine.step()
        except MemoryError:
            if guilty := retriever.engine.isolate():
                blamed.append(guilty)
                guilty.cancel()
    assert blamed == [requests[1]]
    assert [each.vector is None for each in requests] == [False, True, False]
