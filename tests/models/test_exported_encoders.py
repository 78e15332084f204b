"""Exported embedders and rerankers."""

import numpy as np
import pytest

from relume import TextEmbeddingPipeline, TextRerankPipeline, Tokenizer
from relume.types.errors import ModelError
from tests.support.logits_of_openvino import openvino_logits
from tests.support.tiny_exports import INT8, export_bert
from tests.support.tiny_models import TinyModel

QUERY, TEXT = "Where is it?", "It is over the hill."


def random_bert(name):
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.BertConfig(**sizes, vocab_size=384, num_labels=1, architectures=[name], layer_norm_eps=1e-5)
    model, rng = getattr(transformers, name)(config).eval().requires_grad_(False), np.random.default_rng(0)
    for path, values in model.named_parameters():
        spread = 0.2 if values.ndim == 1 else values.shape[1] ** -0.5
        values.copy_(torch.tensor(rng.normal(path.endswith("LayerNorm.weight"), spread, values.shape)))
    return model


def exported(model, stored_as, folder):
    """`model` gets the export's weights."""
    import torch

    tensors = {name: values.numpy() for name, values in model.state_dict().items()}
    export = export_bert(TinyModel(model.config.to_dict(), tensors), stored_as)
    model.load_state_dict({name: torch.tensor(values) for name, values in export.original.tensors.items()})
    return export.save(folder)


@pytest.fixture(scope="module", params=[("f32", 1e-5), (INT8, 2e-3)], ids=["f32", "int8"])
def embedder(request, tmp_path_factory):
    import torch

    (stored_as, tolerance), model = request.param, random_bert("BertModel")
    folder = exported(model, stored_as, tmp_path_factory.mktemp("embedder"))
    tokens = Tokenizer(folder).encode(TEXT).input_ids.data[0].tolist()
    return folder, tokens, model(torch.tensor([tokens])).last_hidden_state[0].numpy(), tolerance


def test_an_embedder_pools_its_first_token_as_openvino_does(embedder):
    folder, _, hidden, tolerance = embedder
    vector = np.array(TextEmbeddingPipeline(folder, "CPU").embed_query(TEXT))
    assert 1 - vector @ hidden[0] / np.linalg.norm(hidden[0]) < tolerance


@pytest.mark.peer
def test_openvino_reads_the_tests_embedders_alike(embedder):
    folder, tokens, hidden, _ = embedder
    np.testing.assert_allclose(openvino_logits(folder, tokens), hidden, atol=5e-3)


@pytest.mark.parametrize("bias", [0.7, 0])
def test_a_reranker_scores_as_its_original(tmp_path, bias):
    model = random_bert("BertForSequenceClassification")
    model.classifier.bias.fill_(bias)
    export = exported(model, "f16", tmp_path / "export")
    model.save_pretrained(original := tmp_path / "original")
    for file in export.glob("tokenizer*"):
        (original / file.name).write_bytes(file.read_bytes())
    scores = [TextRerankPipeline(folder, "CPU").rerank(QUERY, [TEXT])[0][1] for folder in (export, original)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_an_encoder_whose_exports_are_unchecked_is_refused(tmp_path):
    config = exported(random_bert("BertModel"), "f32", tmp_path) / "config.json"
    config.write_text(config.read_text().replace('"bert"', '"nomic_bert"'))
    with pytest.raises(ModelError, match="OpenVINO exports of the 'nomic_bert' architecture"):
        TextEmbeddingPipeline(tmp_path, "CPU")
