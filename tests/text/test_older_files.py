import io
import json
import random

import pytest
import sentencepiece
from transformers import AutoTokenizer

from relume.text.pretokenizers import PRE_TOKENIZERS
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ModelError
from tests.support.tiny_tokenizer import VOCAB_SIZE, tokenizer_json
from tests.support.vocabularies import byte_level_keys, mixed_texts, write_vocabulary

LLAMA = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}


def write_sentencepiece(folder, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(mixed_texts(200)),
        model_writer=model,
        **{**LLAMA, "vocab_size": 420, "byte_fallback": True, "minloglevel": 2, "num_threads": 1, **options},
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_json(path, **content):
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("prefix", [True, False])
def test_tokenizer_model_against_sentencepiece(tmp_path, prefix):
    reference, tokenizer = write_sentencepiece(tmp_path, add_dummy_prefix=prefix), Tokenizer(tmp_path)
    for text in [*mixed_texts(300), "unseen ☃"]:
        assert tokenizer.encode_ids(text) == reference.encode(text, add_bos=True)
        assert tokenizer.decode(reference.encode(text)) == text


@pytest.mark.parametrize(("legacy", "space"), [(True, " "), (False, "")])
def test_tokens_that_a_fine_tune_adds(tmp_path, legacy, space):
    write_sentencepiece(tmp_path)
    write_json(tmp_path / "added_tokens.json", **{"<|im_end|>": 420})
    write_json(tmp_path / "tokenizer_config.json", eos_token="<|im_end|>", add_bos_token=False, legacy=legacy)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.stop_token_ids == {420}
    assert tokenizer.decode(tokenizer.encode_ids("Hello<|im_end|>Hello")) == f"Hello{space}Hello"


@pytest.mark.parametrize(
    "options",
    [{"model_type": "unigram", "hard_vocab_limit": False}, {"normalization_rule_name": "nfkc"}],
)
def test_other_kinds_of_sentencepiece_are_refused(tmp_path, options):
    write_sentencepiece(tmp_path, **options)
    with pytest.raises(ModelError, match="not plain SentencePiece BPE"):
        Tokenizer(tmp_path)


def test_a_damaged_tokenizer_model_gives_our_own_error(tmp_path):
    write_sentencepiece(tmp_path)
    whole, rng, refused = (tmp_path / "tokenizer.model").read_bytes(), random.Random(0), 0
    for _ in range(200):
        at = rng.randrange(len(whole))
        (tmp_path / "tokenizer.model").write_bytes(whole[:at] + rng.randbytes(1) + whole[at + rng.randint(1, 2) :])
        try:
            Tokenizer(tmp_path).encode_ids("Hello")
        except ModelError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_vocab_and_merges_against_transformers(tmp_path, kind):
    model = json.loads(tokenizer_json())["model"]
    write_json(tmp_path / "vocab.json", **model["vocab"])
    merges = "\n".join(["#version: 0.2", *map(" ".join, model["merges"]), ""])
    (tmp_path / "merges.txt").write_text(merges, encoding="utf-8")
    added = {VOCAB_SIZE: {"content": "<a>", "special": True}}
    write_json(tmp_path / "tokenizer_config.json", tokenizer_class=kind, added_tokens_decoder=added)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    (tmp_path / "merges.txt").write_text(merges, encoding="utf-8-sig", newline="\r\n")
    tokenizer = Tokenizer(tmp_path)
    for text in [*mixed_texts(200), "x<a> y"]:
        assert tokenizer.encode_ids(text) == reference.encode(text)

    write_json(tmp_path / "tokenizer_config.json", tokenizer_class="OtherTokenizer")
    with pytest.raises(ModelError, match="how 'other' splits text"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "kind", "pre"),
    [
        ("qwen3_vl", "TokenizersBackend", "qwen2"),
        ("qwen3_5", "Qwen2Tokenizer", "qwen35"),
        ("qwen4_moe", None, "qwen35"),
    ],
)
def test_the_models_type_can_say_how_text_is_split(tmp_path, model_type, kind, pre):
    write_json(tmp_path / "vocab.json", a=0)
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    write_json(tmp_path / "config.json", model_type=model_type)
    write_json(tmp_path / "tokenizer_config.json", tokenizer_class=kind)
    split, _ = json.loads(Tokenizer(tmp_path).definition)["pre_tokenizer"]["pretokenizers"]
    assert (split["pattern"]["Regex"],) == PRE_TOKENIZERS[pre].patterns


@pytest.mark.parametrize(
    ("file", "options", "cause"),
    [
        ("tokenizer.model", {}, "tiktoken's format"),
        ("tekken.json", {"tokenizer_class": "MistralCommonBackend"}, "tiktoken's format"),
        ("qwen.tiktoken", {"auto_map": {"AutoTokenizer": ["tokenization_qwen.QWenTokenizer", None]}}, "Python code"),
    ],
)
def test_a_tokenizer_of_another_library_is_refused_with_the_cause(tmp_path, file, options, cause):
    write_json(tmp_path / "config.json")
    write_json(tmp_path / "tokenizer_config.json", **options)
    (tmp_path / "model.safetensors").touch()
    (tmp_path / file).write_text("IQ== 0\nIg== 1\n")
    with pytest.raises(ModelError, match=cause):
        Tokenizer(tmp_path)


def test_a_gguf_is_preferred_to_older_files_beside_it(tmp_path):
    write_sentencepiece(tmp_path)
    write_vocabulary(tmp_path / "model.gguf", byte_level_keys())
    assert Tokenizer(tmp_path).vocab_size == VOCAB_SIZE
