"""WordPiece and Unigram, from both formats."""

import io
import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download

from relume.text.from_gguf import read_gguf_tokenizer
from relume.text.older_files import _fields
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ModelError
from tests.support.vocabularies import gguf_tokenizer, mixed_texts, outside_data

TEXTS = [*mixed_texts(200), "", " ", "Ça a été \ufb01ni \u2460 \uff21", "x" * 101, "a\x00b\u200bc"]
BERT_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "▁a", "b", "▁[", "▁]", "▁sep", "▁é"]


def bert_keys(extra=(), **keys):
    tokens = [*BERT_TOKENS, *extra]
    roles = {"unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3}
    return {"model": "bert", "tokens": tokens, "token_type": [3] * 4 + [1] * (len(tokens) - 4)} | roles | keys


def converted_word_piece(definition):
    """As llama.cpp's converter writes it."""
    ids, special = definition["model"]["vocab"], {token["content"] for token in definition["added_tokens"]}
    texts = sorted(ids, key=ids.get)
    return {
        "model": "bert",
        "tokens": [text if text in special else text[2:] if text.startswith("##") else "▁" + text for text in texts],
        "token_type": [3 if text in special else 1 for text in texts],
    }


def converted_unigram(model):
    """As llama.cpp's converter writes XLM-RoBERTa's, whose ids are SentencePiece's plus one."""
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
    ordinary = range(3, len(pieces))
    return {
        "model": "t5",
        "tokens": ["<s>", "<pad>", "</s>", "<unk>", *map(pieces.id_to_piece, ordinary), "[PAD250000]"],
        "scores": [0.0] * 4 + [*map(pieces.get_score, ordinary), -10000.0],
        "token_type": [3, 3, 3, 2] + [1] * len(ordinary) + [5],
        "add_space_prefix": True,
        "remove_extra_whitespaces": True,
        "precompiled_charsmap": list(dict(_fields(dict(_fields(model))[3]))[2]),
        "bos_token_id": 0,
        "eos_token_id": 2,
        "seperator_token_id": 2,
        "unknown_token_id": 3,
    }


@pytest.fixture(scope="module")
def unigram_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*mixed_texts(100), "< / s >"]),
        model_writer=model,
        vocab_size=120,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def test_the_word_piece_cases_of_llama_cpp():
    tokenizer = Tokenizer(outside_data("vocab/bert-bge.gguf"))
    texts = outside_data("vocab/bert-bge.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = outside_data("vocab/bert-bge.gguf.out").read_text().splitlines()
    assert len(texts) == len(lines) > 40
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode_ids(text) == [101, *map(int, line.split()), 102], text


def test_a_word_piece_pair_has_two_types_and_stays_text(tmp_path):
    tokenizer = gguf_tokenizer(tmp_path, bert_keys())
    assert tokenizer.encode_with_types(["Ab ?", "[SEP]"]) == ([2, 4, 5, 1, 3, 6, 8, 7, 3], [0] * 5 + [1] * 4)
    assert tokenizer.encode_with_types(["a", "abbb"], most=6) == ([2, 4, 3, 4, 5, 3], [0, 0, 0, 1, 1, 1])
    assert tokenizer.decode(tokenizer.encode_ids("abb  A")) == "abb a"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (bert_keys(), [4, 1]),
        (bert_keys(**{"normalizer.strip_accents": False}), [4, 9]),
        (bert_keys(**{"normalizer.lowercase": False}), [1, 9]),
        (bert_keys([f"▁{chr(code)}" for code in range(65, 91)]), [10, 9]),
    ],
)
def test_case_and_accents_follow_the_file_or_else_the_vocabulary(tmp_path, keys, expected):
    assert gguf_tokenizer(tmp_path, keys).encode_ids("A é", add_special_tokens=False) == expected


def test_unigram_is_sentencepiece(tmp_path, unigram_model):
    tokenizer = gguf_tokenizer(tmp_path, converted_unigram(unigram_model))
    reference = sentencepiece.SentencePieceProcessor(model_proto=unigram_model)
    for text in ["Hello  world ", " the \uff21\u2460\ufb01 é\t日本語", "a</s>b <s>", "\uff1c/s\uff1e", ""]:
        ids = [token + 1 if token else 3 for token in reference.encode(text)]
        assert tokenizer.encode_with_types([text])[0] == [0, *ids, 2], text
    assert tokenizer.encode_with_types(["", ""]) == ([0, 2, 2, 2], [0] * 4)
    assert tokenizer.decode(tokenizer.encode_ids(" Hello  world")) == "Hello world"


def test_a_damaged_unigram(tmp_path, unigram_model):
    keys = converted_unigram(unigram_model)
    whole = keys["precompiled_charsmap"]
    for damage, message in [
        ({"precompiled_charsmap": whole[:2000]}, "charsmap"),
        ({"precompiled_charsmap": [*whole[:4], 0, 0xFF, 0xFF, 0x7F, *whole[8:]]}, "charsmap"),
        ({"scores": None}, "scores"),
        ({"unknown_token_id": 9999}, "unknown text"),
    ]:
        with pytest.raises(ModelError, match=message):
            gguf_tokenizer(tmp_path, keys | damage)


@pytest.mark.parametrize(("adds_separator", "middle"), [(True, [3, 3]), (False, [3])])
def test_a_byte_level_encoder_frames_a_pair_as_its_file_says(adds_separator, middle):
    keys = bert_keys(model="gpt2", pre="modern-bert", merges=[], eos_token_id=3, add_sep_token=adds_separator)
    keys |= {"add_bos_token": True, "add_eos_token": True}
    definition, _ = read_gguf_tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, "a file")
    assert tokenizers.Tokenizer.from_str(json.dumps(definition)).encode("b", "b").ids == [2, 5, *middle, 5, 3]


def assert_same_as_the_original(tokenizer, name):
    original = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    original.no_padding()
    for most in (None, 16):
        original.enable_truncation(most or 10**6)
        for texts in [*zip(TEXTS), *zip(TEXTS, TEXTS[::-1], strict=True)]:
            expected = original.encode(*texts)
            assert tokenizer.encode_with_types(texts, most) == (expected.ids, expected.type_ids), texts


@pytest.mark.hub
def test_real_word_piece(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    keys = converted_word_piece(json.loads(Path(hf_hub_download(name, "tokenizer.json")).read_bytes()))
    for tokenizer in (Tokenizer(name), gguf_tokenizer(tmp_path, keys)):
        assert_same_as_the_original(tokenizer, name)
        assert tokenizer.decode(tokenizer.encode_ids("Unaffable tokenizers")) == "unaffable tokenizers"


@pytest.mark.hub
def test_real_unigram(tmp_path):
    name = "FacebookAI/xlm-roberta-base"
    keys = converted_unigram(Path(hf_hub_download(name, "sentencepiece.bpe.model")).read_bytes())
    for tokenizer in (Tokenizer(name), gguf_tokenizer(tmp_path, keys)):
        assert_same_as_the_original(tokenizer, name)
        assert not tokenizer.control_token_ids & set(tokenizer.encode_with_types(["a</s>b <mask>"])[0][1:-1])
