"""A model's suppress_tokens are never chosen."""

import json

import pytest

from relume import LLMPipeline
from relume.types.errors import ModelError
from tests.support.fake_engine import generate
from tests.support.logits import load_transformers
from tests.support.tiny_models import tiny_model
from tests.support.tiny_tokenizer import add_gguf_tokenizer
from tests.support.vlm_reference import load_core

PROMPT = list(range(10, 20))


def answers(model, **fields):
    return [each.generated_ids for each in generate(load_core(model).engine, PROMPT, **fields).results()]


def suppressing(folder, tokens):
    (tiny_model("llama").save(folder) / "generation_config.json").write_text(json.dumps({"suppress_tokens": tokens}))
    return folder


def test_answers_are_those_of_transformers(tmp_path, monkeypatch):
    import torch

    [free] = answers(tiny_model("llama").save(tmp_path / "free"))
    folder = suppressing(tmp_path / "folder", free)
    expected = load_transformers(folder).generate(torch.tensor([PROMPT]), max_new_tokens=8)[0, len(PROMPT) :].tolist()
    assert answers(folder) == [expected] and not set(free) & set(expected)
    assert answers(folder, logit_bias=dict.fromkeys(free, 0)) == [free]

    def add_tokenizer(writer, *arguments):
        add_gguf_tokenizer(writer, *arguments)
        writer.add_array("tokenizer.ggml.suppress_tokens", [*free, 10**6])

    monkeypatch.setattr("tests.support.tiny_gguf.add_gguf_tokenizer", add_tokenizer)
    assert answers(tiny_model("llama").save_gguf(tmp_path / "model.gguf")) == [expected]


@pytest.mark.parametrize("fields", [{"do_sample": True}, {"num_beams": 3}])
def test_samples_and_beams_avoid_them(tmp_path, fields):
    chosen = answers(suppressing(tmp_path, list(range(300))), num_return_sequences=3, **fields)
    assert min(map(min, chosen)) >= 300


@pytest.mark.parametrize("tokens", [7, [-1], ["a"]])
def test_what_is_no_list_of_ids_is_refused(tmp_path, tokens):
    with pytest.raises(ModelError, match="suppress_tokens"):
        LLMPipeline(suppressing(tmp_path, tokens))
