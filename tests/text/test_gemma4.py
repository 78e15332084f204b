"""Gemma 4's GGUF tokenizer, as llama.cpp's converter and Ollama's write it."""

import json

import numpy as np
import pytest
import tokenizers
from transformers import GemmaTokenizer

from relume.sampling.grammar import GrammarCompiler
from relume.sources.resolve import resolve
from relume.text import excerpts
from relume.text.incremental import IncrementalDecoder
from relume.text.spec import read_tokenizer_spec
from relume.text.tokenizer import Tokenizer
from relume.types.structured_output import StructuredOutputConfig
from tests.support.vocabularies import assert_same_as_llama_cpp, gguf_tokenizer, mixed_texts, write_vocabulary

CONTROL = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>"]
SHOWN = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>']
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
TEXTS = [*mixed_texts(300), " a", "\n\n\n a\n", "<table></s>", "<0x41>", "\x00", "<|turn>user\n a<turn|> <|channel>b"]


@pytest.fixture(scope="module")
def learnt():
    """Tokens and merges that reach across words, but not across lines. Rare characters are left to bytes."""
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    library.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("\n+"), "isolated")
    texts = [text for text in mixed_texts(1000) if "🙂" not in text and "日" not in text]
    library.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=600, show_progress=False))
    model = json.loads(library.to_str())["model"]
    return [*CONTROL, *SHOWN, *BYTES, "<table>", "</s>", *sorted(model["vocab"])], model["merges"]


@pytest.fixture(scope="module")
def converted_keys(learnt):
    tokens, merges = learnt
    types = dict.fromkeys(CONTROL, 3) | dict.fromkeys(SHOWN, 4) | dict.fromkeys(BYTES, 6)
    return {
        "model": "gemma4",
        "tokens": tokens,
        "scores": [-1000.0] * len(tokens),
        "token_type": [types.get(token, 1) for token in tokens],
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": 2,
        "eos_token_id": 1,
        "unknown_token_id": 3,
        "add_bos_token": False,  # as in the first files
        "add_space_prefix": False,
    }


@pytest.fixture(params=["llama.cpp", "Ollama"])
def keys(request, converted_keys):
    tokens = converted_keys["tokens"]
    of_ollama = {
        "model": "llama",
        "pre": "gemma4",
        "scores": [float(index) for index in range(len(tokens))],
        "token_type": [3 if token in CONTROL + SHOWN else 1 for token in tokens],
        "add_space_prefix": None,
    }
    return converted_keys | (of_ollama if request.param == "Ollama" else {})


def test_ids_and_text_are_those_of_transformers(tmp_path, learnt, keys):
    tokens, merges = learnt
    vocabulary = {token: index for index, token in enumerate(tokens)}
    reference = GemmaTokenizer(vocabulary, list(map(tuple, merges)), extra_special_tokens=CONTROL + SHOWN)
    tokenizer = gguf_tokenizer(tmp_path, keys)
    for text in TEXTS:
        ids = reference.encode(text, add_special_tokens=False)
        assert tokenizer.encode_ids(text) == [2, *ids], text
        decoder = IncrementalDecoder(tokenizer, skip_special_tokens=False)
        assert "".join(map(decoder.push, ids)) == text


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore:.*llama_log_callback")
def test_against_llama_cpp(tmp_path, converted_keys):
    assert_same_as_llama_cpp(write_vocabulary(tmp_path / "v.gguf", converted_keys), TEXTS)


def test_what_ends_an_answer_and_what_is_shown(tmp_path, keys):
    tokenizer = gguf_tokenizer(tmp_path, keys, template="{{ messages[0].content }}")
    assert {keys["tokens"][token] for token in tokenizer.stop_token_ids} == {"<eos>", "<turn|>", "<|tool_response>"}
    answer = '<|channel>thought\nHm.<channel|>So.<|tool_call>call:f{x:<|"|>a<|"|>}<tool_call|>'
    assert tokenizer.decode(tokenizer.encode_ids(answer + "<|tool_response><turn|>")) == answer
    assert min(tokenizer.encode_chat([{"role": "user", "content": answer}])[1:]) >= len(CONTROL + SHOWN)


def test_excerpts_encode_as_the_whole_does(tmp_path, keys, monkeypatch):
    monkeypatch.setattr(excerpts, "COST_OF_WHOLE", 10**9)
    path = write_vocabulary(tmp_path / "v.gguf", keys)
    excerpted = Tokenizer.from_spec(read_tokenizer_spec(resolve(path, weights=False), indexed=True))
    assert list(map(excerpted.encode_ids, TEXTS)) == list(map(Tokenizer(path).encode_ids, TEXTS))
    assert excerpted._codec._excerpts


def test_a_grammar_reads_tokens_as_they_are_decoded(tmp_path, keys):
    tokenizer, text = gguf_tokenizer(tmp_path, keys), " world 🙂\n<table>"
    config = StructuredOutputConfig(regex=text)
    grammar, rng, tokens = GrammarCompiler(tokenizer).compile(config), np.random.default_rng(0), []
    while not grammar.exhausted:
        row = rng.random(tokenizer.vocab_size, np.float32)
        grammar.mask(row, sorted(tokenizer.stop_token_ids))
        tokens.append(int(row.argmax()))
        grammar.advance(tokens[-1])
    assert tokenizer.decode(tokens) == text


def test_a_grammar_for_any_text_allows_no_control_token(tmp_path, keys):
    tokenizer = gguf_tokenizer(tmp_path, keys)
    row = np.zeros(tokenizer.vocab_size, np.float32)
    GrammarCompiler(tokenizer).compile(StructuredOutputConfig(regex="(?s).+")).mask(row, [1])
    assert np.isinf(row[sorted(tokenizer.control_token_ids)]).all()
    assert row[keys["tokens"].index("<table>")] == 0
