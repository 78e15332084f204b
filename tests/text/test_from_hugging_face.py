import json

import pytest
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast, TokenizersBackend

from relume.text.tokenizer import Tokenizer
from relume.types.errors import ModelError
from tests.support.tiny_tokenizer import VOCAB_SIZE, write_hf_tokenizer
from tests.support.vocabularies import hf_tokenizer_folder, mixed_texts, sentencepiece_keys


@pytest.fixture
def folder(tmp_path):
    write_hf_tokenizer(tmp_path)
    return tmp_path


def update(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | changes))


def assert_same_as_transformers(name, texts, loader=AutoTokenizer):
    ours, theirs = Tokenizer(name), loader.from_pretrained(name)
    for text in texts:
        ids = theirs.encode(text)
        assert ours.encode_ids(text) == ids, text
        for skip in (True, False):
            assert ours.decode(ids, skip) == theirs.decode(ids, skip_special_tokens=skip)
    assert (ours.get_bos_token_id(), ours.get_eos_token()) == (theirs.bos_token_id, theirs.eos_token)


def test_byte_level(folder):
    assert_same_as_transformers(folder, [*mixed_texts(100), "a<|im_end|> b"])


def test_sentencepiece(tmp_path):
    vocabulary = {token: index for index, token in enumerate(sentencepiece_keys()["tokens"])}
    merges = [("b", "c"), ("a", "b"), ("▁", "a"), ("▁", "ab")]
    LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True).save_pretrained(tmp_path)
    assert_same_as_transformers(tmp_path, [*mixed_texts(100), "abc ab</s>a b"])


@pytest.mark.hub
def test_real_tokenizers():
    assert_same_as_transformers("distilbert/distilgpt2", mixed_texts(200))
    # AutoTokenizer would rebuild this one as GPT-2's, without the step of its tokenizer.json that isolates digits.
    assert_same_as_transformers("HuggingFaceTB/SmolLM2-135M-Instruct", mixed_texts(200), PreTrainedTokenizerFast)


def test_tokens_that_only_the_config_adds(folder):
    added = {VOCAB_SIZE: {"content": "<a>", "special": True}, VOCAB_SIZE + 1: {"content": "<b>", "special": False}}
    update(folder / "tokenizer_config.json", added_tokens_decoder=added)
    assert_same_as_transformers(folder, ["x<a>y<b>"])


@pytest.mark.parametrize("extra", [["<|image|>"], {"image_token": "<|image|>"}])
def test_the_files_that_transformers_5_saves(tmp_path, extra):
    hf_tokenizer_folder(tmp_path, template="{{ image_token }}{{ messages[0].content }}", extra_special_tokens=extra)
    (tmp_path / "tekken.json").write_text("Mistral's models have this too, and it is not read")
    assert_same_as_transformers(tmp_path, [*mixed_texts(20), "a<|image|>b"], TokenizersBackend)
    chat, reference = [{"role": "user", "content": "a"}], TokenizersBackend.from_pretrained(tmp_path)
    assert Tokenizer(tmp_path).encode_chat(chat) == reference.apply_chat_template(chat, return_dict=False)


def test_a_saved_length_limit_cuts_nothing(folder):
    expected = Tokenizer(folder).encode_ids("x " * 50)
    update(folder / "tokenizer.json", truncation={"max_length": 4, "strategy": "LongestFirst", "stride": 0})
    assert Tokenizer(folder).encode_ids("x " * 50) == expected


@pytest.mark.parametrize(("left", "right"), [("a ", "b"), ("#version", "2")])
def test_merges_that_cannot_be_written_on_a_line(folder, left, right):
    tokens = [*dict.fromkeys(left + right), *(left[:end] for end in range(2, len(left) + 1)), left + right]
    merges = [[token[:-1], token[-1]] for token in tokens if len(token) > 1]
    model = {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}
    update(folder / "tokenizer.json", model=model, pre_tokenizer=None, added_tokens=[])
    assert Tokenizer(folder).encode_ids(left + right) == [len(tokens) - 1]


def test_stop_tokens(folder):
    update(folder / "config.json", text_config={"eos_token_id": 5})
    assert Tokenizer(folder).stop_token_ids == {2, 5}
    update(folder / "generation_config.json", eos_token_id=[0, 7])
    assert Tokenizer(folder).stop_token_ids == {0, 2, 7}


def test_later_files_give_the_template(folder):
    for name in ("tokenizer_config.json", "processor_config.json", "chat_template.json"):
        update(folder / name, chat_template=name)
        assert Tokenizer(folder).chat_template == name
    (folder / "chat_template.jinja").write_bytes("{% if true %}\r\né\r\n{% endif %}\r\n".encode("utf-8-sig"))
    assert Tokenizer(folder).apply_chat_template([{"role": "user"}], True) == "é\n"


def test_named_templates(folder):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    update(folder / "tokenizer_config.json", chat_template=named)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "rag.jinja").write_text("documents")
    tokenizer, chat = Tokenizer(folder), [{"role": "user"}]
    assert tokenizer.apply_chat_template(chat, True) == "plain"
    assert tokenizer.apply_chat_template(chat, True, tools=[{}]) == "tools"
    assert tokenizer.apply_chat_template(chat, True, "rag") == "documents"


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("tokenizer.json", {"decoder": {"type": "CTC"}}, "decoder 'CTC'"),
        ("tokenizer.json", {"model": {}}, "lacks 'vocab'"),
        ("tokenizer.json", {"added_tokens": 3}, "damaged"),
        ("tokenizer.json", {"normalizer": {"type": "New"}}, "damaged"),
        ("tokenizer_config.json", {"chat_template": 3}, "not text"),
        ("generation_config.json", {"eos_token_id": "2"}, "token id"),
    ],
)
def test_a_tokenizer_that_cannot_be_used(folder, file, changes, message):
    update(folder / file, **changes)
    with pytest.raises(ModelError, match=message):
        Tokenizer(folder).encode_ids("a")


def test_a_model_without_tokenizer_json(tmp_path):
    update(tmp_path / "config.json")
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ModelError, match=r"has no tokenizer.json"):
        Tokenizer(tmp_path)
