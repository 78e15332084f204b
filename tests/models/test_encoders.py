"""Each family of embedders and rerankers, from both formats, against transformers."""

import json

import numpy as np
import pytest
import torch
from gguf import PoolingType

from relume import LLMPipeline, ModelError, TextEmbeddingPipeline, TextRerankPipeline
from relume.loading.tasks import retrieval_task
from relume.sources.resolve import resolve
from tests.support.accelerators import DEVICE
from tests.support.tiny_encoders import FAMILIES, WIDTH, run, save_folder, save_gguf, tiny_encoder, unit

# The longest is over a segment of keys, and past the farthest of MPNet's buckets.
TEXTS = ["why is the sky blue?", "a", "the quick brown fox jumps over the lazy dog, " * 8, "hello there"]
QUERY = "what jumps?"
CLOSE = {"rtol": 0, "atol": 2e-3}  # keys and values are rounded to F16; the rows are of size 1
MEAN = [("Pooling", {"pooling_mode": "mean"})]
QUESTION = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    "search query, retrieve relevant passages that answer the query\n<Query>: {}\n<Document>: ",
    "{}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
)


def forms(families, lacking=()):
    in_gguf = [(each, "gguf") for each in families if FAMILIES[each][0] and each not in lacking]
    return [(each, "folder") for each in families] + in_gguf


def scores(pipeline, query, texts):
    return [score for _, score in sorted(pipeline.rerank(query, texts))]


def sigmoid(x):
    return 1 / (1 + np.exp(-np.asarray(x)))


@pytest.mark.parametrize(("family", "kind"), forms(FAMILIES))
def test_vectors_are_those_of_transformers_whatever_their_neighbours(tmp_path, family, kind):
    model = tiny_encoder(family)
    path = save_folder(model, tmp_path, MEAN)
    path = save_gguf(path, tmp_path / "m.gguf", PoolingType.MEAN) if kind == "gguf" else path
    assert retrieval_task(resolve(path)) == "embed"
    rows = [run(model, text) for text in TEXTS]
    kinds = TextEmbeddingPipeline.PoolingType
    for pooling, pool in (
        (None, lambda x: x.mean(0)),
        (kinds.CLS, lambda x: x[0]),
        (kinds.LAST_TOKEN, lambda x: x[-1]),
    ):
        pipeline = TextEmbeddingPipeline(path, pooling_type=pooling, normalize=False)
        vectors = pipeline.embed_documents(TEXTS)
        # A mean evens out the rounding of single rows.
        np.testing.assert_allclose(
            vectors, [pool(each) for each in rows], rtol=0, atol=1e-2 if pooling is not None else 2e-3
        )
        if DEVICE == "CPU":
            alone = TextEmbeddingPipeline(
                path, pooling_type=pooling, normalize=False, threads=1, graph_cache_capacity=0
            )
            assert [alone.embed_query(text) for text in TEXTS] == vectors
            assert pipeline.embed_documents(TEXTS[::-1] * 4) == vectors[::-1] * 4
    with pytest.raises(ModelError, match=r"cannot generate text: it is an embedding model; use TextEmbeddingPipeline"):
        LLMPipeline(path)
    with pytest.raises(ModelError, match="is an embedding model"):
        TextRerankPipeline(path)


@pytest.mark.parametrize(
    ("family", "kind"), forms(["bert", "xlm-roberta", "mpnet", "nomic_bert", "modernbert"], ["bert", "nomic_bert"])
)
def test_scores_are_those_of_transformers(tmp_path, family, kind):
    model = tiny_encoder(family, labels=1)
    path = save_folder(model, tmp_path)
    path = save_gguf(path, tmp_path / "m.gguf") if kind == "gguf" else path
    assert retrieval_task(resolve(path)) == "rerank"
    found = scores(TextRerankPipeline(path, top_n=9), QUERY, TEXTS)
    np.testing.assert_allclose(found, sigmoid([run(model, QUERY, text)[0] for text in TEXTS]), **CLOSE)
    with pytest.raises(ModelError, match="is a reranker"):
        TextEmbeddingPipeline(path)


def test_of_several_labels_the_second_is_the_score(tmp_path):
    model = tiny_encoder("bert", labels=3)
    expected = [torch.tensor(run(model, QUERY, text)).softmax(0)[1] for text in TEXTS]
    np.testing.assert_allclose(
        scores(TextRerankPipeline(save_folder(model, tmp_path), top_n=9), QUERY, TEXTS), expected, **CLOSE
    )


def test_a_bert_reranker_that_lost_its_pooler_is_refused(tmp_path):
    path = save_gguf(save_folder(tiny_encoder("bert", labels=1), tmp_path), tmp_path / "m.gguf")
    with pytest.raises(ModelError, match="lacks its pooler"):
        TextRerankPipeline(path)


@pytest.mark.parametrize("kind", ["folder", "modules", "gguf"])
def test_qwen3_scores_by_yes_and_no(tmp_path, kind):
    model, texts = tiny_encoder("qwen3", labels=2), [TEXTS[0], TEXTS[3]]
    no, yes = range(model.config.vocab_size)[-2:]
    modules = [("LogitScore", {"true_token_id": yes, "false_token_id": no})] * (kind == "modules")
    path = save_folder(model, tmp_path / ("tiny-Reranker" if kind == "folder" else "tiny"), modules)
    path = save_gguf(path, tmp_path / "m.gguf", PoolingType.RANK) if kind == "gguf" else path
    assert retrieval_task(resolve(path)) == "rerank"
    start, ends = QUESTION[0].format(QUERY), [QUESTION[1].format(text) for text in texts]
    logits = np.array([run(model, start + end)[-1] for end in ends])
    pipeline = TextRerankPipeline(path)
    np.testing.assert_allclose(scores(pipeline, QUERY, texts), sigmoid(logits[:, yes] - logits[:, no]), **CLOSE)
    assert scores(pipeline, start, ends) == scores(pipeline, QUERY, texts)

    length = len(pipeline.get_tokenizer().encode_ids(start + ends[1]))
    cutting = TextRerankPipeline(path, max_length=length)
    assert scores(cutting, QUERY, [texts[1] + " and more"]) == scores(cutting, QUERY, texts[1:])
    assert scores(cutting, start, [QUESTION[1].format(texts[1] + " and more")]) == scores(cutting, QUERY, texts[1:])


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_embedding_gemmas_dense_layers(tmp_path, kind):
    model, draw = tiny_encoder("gemma3_text"), np.random.default_rng(0)
    up, down = (draw.normal(size=shape).astype(np.float32) for shape in ((96, WIDTH), (WIDTH, 96)))
    linear = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    dense = [("Dense", linear | {"out_features": len(each)}, {"linear.weight": each}) for each in (up, down)]
    path = save_folder(model, tmp_path, [*MEAN, *dense, ("Normalize", {})])
    if kind == "gguf":
        path = save_gguf(path, tmp_path / "m.gguf", PoolingType.MEAN, {"dense_2.weight": up, "dense_3.weight": down})
    expected = [unit(down @ up @ run(model, text).mean(0)) for text in TEXTS]
    np.testing.assert_allclose(TextEmbeddingPipeline(path).embed_documents(TEXTS), expected, rtol=0, atol=3e-4)


def test_nomics_own_config(tmp_path):
    path = save_folder(tiny_encoder("nomic_bert"), tmp_path, MEAN)
    expected = TextEmbeddingPipeline(path).embed_documents(TEXTS)
    sizes = {"n_embd": WIDTH, "n_inner": 96, "n_layer": 2, "n_head": 2, "n_positions": 8192, "rotary_emb_base": 1000}
    config = sizes | {"model_type": "nomic_bert", "activation_function": "swiglu", "rotary_emb_fraction": 1.0}
    (path / "config.json").write_text(json.dumps(config))
    assert TextEmbeddingPipeline(path).embed_documents(TEXTS) == expected
    (path / "config.json").write_text(json.dumps(config | {"prenorm": True}))
    with pytest.raises(ModelError, match="prenorm"):
        TextEmbeddingPipeline(path)


@pytest.mark.parametrize("family", FAMILIES)
def test_quantised_through_the_model_cache(tmp_path, family):
    path = save_folder(tiny_encoder(family), tmp_path / "model", [*MEAN, ("Normalize", {})])
    cold, warm = (TextEmbeddingPipeline(path, quantize="q8_0", cache_dir=tmp_path / "cache") for _ in range(2))
    assert [each.get_metrics().load_report.cache for each in (cold, warm)] == ["miss", "hit"]
    vectors, floats = warm.embed_documents(TEXTS), TextEmbeddingPipeline(path).embed_documents(TEXTS)
    assert vectors == cold.embed_documents(TEXTS) != floats
    assert np.multiply(vectors, floats).sum(1).min() > 0.995


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_q4_k_is_closer_than_q4_0(tmp_path, family):
    path = save_folder(tiny_encoder(family), tmp_path, MEAN)
    floats, q4_k, q4_0 = (
        np.array(TextEmbeddingPipeline(path, quantize=each).embed_documents(TEXTS)) for each in (None, "q4_k", "q4_0")
    )
    assert 0 < np.linalg.norm(q4_k - floats) < np.linalg.norm(q4_0 - floats)


@pytest.mark.peer
@pytest.mark.parametrize("family", [name for name, (architecture, _) in FAMILIES.items() if architecture])
def test_llama_cpp_reads_the_same_files_alike(tmp_path, family):
    from llama_cpp import Llama

    path = save_gguf(save_folder(tiny_encoder(family), tmp_path), tmp_path / "m.gguf", PoolingType.MEAN)
    peer = Llama(str(path), embedding=True, n_threads=1, n_threads_batch=1, verbose=False)
    expected = [peer.embed(text, normalize=True) for text in TEXTS]
    assert np.multiply(TextEmbeddingPipeline(path).embed_documents(TEXTS), expected).sum(1).min() > 0.9999


@pytest.mark.hub
def test_minilm_is_that_of_transformers():
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    texts = [*TEXTS, "Café, naïve, 東京!", "", "far too long " * 100]
    with torch.no_grad():
        inputs = (tokenizer(text, truncation=True, max_length=256, return_tensors="pt") for text in texts)
        expected = [unit(model(**each)[0][0].mean(0).numpy()) for each in inputs]
    found = TextEmbeddingPipeline(name, truncate=True).embed_documents(texts)
    assert np.multiply(found, expected).sum(1).min() > 0.99999
