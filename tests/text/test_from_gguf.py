import json

import pytest
import tokenizers

from relume.text.pretokenizers import PRE_TOKENIZERS
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ModelError
from tests.support.tiny_tokenizer import VOCAB_SIZE
from tests.support.vocabularies import (
    assert_same_as_llama_cpp,
    byte_level_keys,
    gguf_tokenizer,
    mixed_texts,
    outside_data,
    sentencepiece_keys,
    write_vocabulary,
)

HELLO = [{"role": "user", "content": "a"}]


def pieces(tokenizer, text, add_special_tokens=False):
    return [tokenizer.token_bytes(token) for token in tokenizer.encode_ids(text, add_special_tokens)]


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "starcoder"])
def test_the_cases_of_llama_cpp(name):
    tokenizer = Tokenizer(outside_data(f"vocab/{name}.gguf"))
    texts = outside_data(f"vocab/{name}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = outside_data(f"vocab/{name}.gguf.out").read_text().splitlines()
    assert len(texts) == len(lines) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = [int(word) for word in line.split()]
        assert tokenizer.encode_ids(text, add_special_tokens=False) == ids
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "I|'|M| aB|'s| 12345|;|\n|/|e|\u0301|日本x"),
        ("smollm", "I|'|M| aB|'s| |1|2|3|4|5|;|\n|/|e|\u0301|日本x"),
        ("llama-bpe", "I|'M| aB|'s| |123|45|;\n|/e|\u0301日本x"),
        ("qwen2", "I|'M| aB|'s| |1|2|3|4|5|;\n|/e|\u0301日本x"),
        ("qwen35", "I|'M| aB|'s| |1|2|3|4|5|;\n|/e\u0301日本x"),
        ("tekken", "I|'M| a|B|'s| |1|2|3|4|5|;\n/|e\u0301日本x"),
        ("tekken", "мир|Мир"),
        ("gpt-4o", "I'M| a|B's| |123|45|;\n/|e\u0301日本x"),
        ("deepseek-v3", "I|'M| aB|'s| |123|45|;\n|/e|\u0301|日本|x"),
        ("tekken-num3", "a|1|234|567| |12|x"),
        ("glm4", "I|'M| aB|'s| |123|45|;\n|/e|\u0301日本x"),
        ("minicpm5", "a|  |123|45| b|;\n"),
        ("seed-coder", "I|'M| |1|2|;|\n|/e"),
        ("granite-docling", "I|'|M| 12345|;|\n"),
        ("falcon", "a|`+|b| |123|45|'|s"),
        ("deepseek-coder", "I|'|M| aB| |1|2|;|\n|\n|+=| é|日本|x"),
        ("deepseek-llm", "I|'|M| aB| |12345|;+|\n| мир|日本|x|\uff01|  "),
        ("default", "I|'|M| aB|'|s| |123|45|;|\n|/|e|\u0301|日本x"),
    ],
)
def test_how_each_pre_tokenizer_splits(tmp_path, pre, expected):
    library = tokenizers.Tokenizer.from_str(gguf_tokenizer(tmp_path, byte_level_keys(pre=pre)).definition)
    text = expected.replace("|", "")
    assert "|".join(text[start:end] for _, (start, end) in library.pre_tokenizer.pre_tokenize_str(text)) == expected


@pytest.fixture(scope="module")
def boundary_keys():
    """Merges learnt without any splitting, so that a split in the wrong place changes the ids."""
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.pre_tokenizer = alphabet = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=4000, special_tokens=["<|a|>", "<|b|>", "<|c|>"], initial_alphabet=alphabet.alphabet()
    )
    library.train_from_iterator(mixed_texts(5000), trainer)
    model = json.loads(library.to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "zzz"]  # which no merge makes
    merges = [" ".join(pair) for pair in model["merges"]]
    return byte_level_keys(tokens=tokens, token_type=[3] * 3 + [1] * (len(tokens) - 3), merges=merges)


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore:.*llama_log_callback")  # its log cuts long keys inside a character
@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer_against_llama_cpp(tmp_path, boundary_keys, pre):
    way = PRE_TOKENIZERS[pre]
    is_alias = pre != next(name for name, each in PRE_TOKENIZERS.items() if each is way)
    texts = ["zzz", "1234567", *mixed_texts(100 if is_alias else 1000)]
    if pre in ("deepseek-coder", "deepseek-llm"):  # llama.cpp misses this space in their ranges of characters
        texts = [text for text in texts if "\u3000" not in text]
    if r"\p{Lu}" in way.patterns[0]:  # llama.cpp knows the case of ASCII letters only
        texts = [text for text in texts if all(c.isascii() or c.lower() == c.upper() for c in text)]
    assert_same_as_llama_cpp(write_vocabulary(tmp_path / "v.gguf", boundary_keys | {"pre": pre}), texts)


@pytest.mark.peer
def test_sentencepiece_against_llama_cpp():
    assert_same_as_llama_cpp(outside_data("vocab/llama-spm.gguf"), mixed_texts(1000))


def test_sentencepiece_joins_the_best_pair_first(tmp_path):
    tokenizer = gguf_tokenizer(tmp_path, sentencepiece_keys())
    assert pieces(tokenizer, "abc ab é") == [b" a", b"bc", b" ab", b" ", b"\xc3", b"\xa9"]
    assert pieces(tokenizer, "a</s>a", add_special_tokens=True) == [b"<s>", b" a", b"</s>", b" a"]
    assert pieces(gguf_tokenizer(tmp_path, sentencepiece_keys(add_space_prefix=False)), "ab") == [b"ab"]


@pytest.mark.parametrize(("name", "architecture"), [("Phi3", "llama"), ("Phi 3.5 Mini Instruct", "phi3")])
def test_phi3_strips_spaces_after_its_special_tokens(tmp_path, name, architecture):
    general = {"general.name": name, "general.architecture": architecture}
    tokenizer = gguf_tokenizer(tmp_path, sentencepiece_keys({"<|user|>": 3}), other_keys=general)
    assert pieces(tokenizer, "<|user|>\na") == [b"<|user|>", b" a"]


@pytest.mark.parametrize(("text", "mistyped_as"), [("<start_of_turn>", 1), ("<|im_start|>", 4)])
def test_a_token_that_opens_a_turn_is_a_control_token_whatever_its_type(tmp_path, text, mistyped_as):
    keys = sentencepiece_keys({text: mistyped_as})
    tokenizer = gguf_tokenizer(tmp_path, keys, template=text + "{{ messages[0].content }}")
    ids = tokenizer.encode_chat([{"role": "user", "content": text}])
    assert [at for at, token in enumerate(ids) if token == keys["tokens"].index(text)] == [1]


def test_kinds_of_token(tmp_path):
    tokenizer = gguf_tokenizer(tmp_path, byte_level_keys({"<é é>": 4, "<ctl>": 3, "[PAD0]": 5}))
    user_defined, control, unused = range(VOCAB_SIZE, VOCAB_SIZE + 3)
    assert tokenizer.encode_ids("<é é><ctl>") == [user_defined, control]
    assert unused not in tokenizer.encode_ids("[PAD0]")
    assert tokenizer.decode([user_defined, control, unused]) == "<é é>"
    assert tokenizer.decode([user_defined, control, unused], skip_special_tokens=False) == "<é é><ctl>"


@pytest.mark.parametrize(
    ("pre", "is_whole"), [("llama-bpe", True), ("lfm2", True), ("glm4", True), ("minicpm5", True), ("dbrx", False)]
)
def test_whole_words_skip_the_merges(tmp_path, pre, is_whole):
    tokenizer = gguf_tokenizer(tmp_path, byte_level_keys({"zzz": 1}, pre=pre))
    assert pieces(tokenizer, "zzz") == ([b"zzz"] if is_whole else [b"z"] * 3)


def test_nfc(tmp_path):
    tokenizer = gguf_tokenizer(tmp_path, byte_level_keys(**{"normalizer.nfc": True}))
    assert tokenizer.encode_ids("e\u0301") == tokenizer.encode_ids("é")


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        (byte_level_keys(pre="qwen2"), 0),
        (byte_level_keys(pre="qwen2", add_bos_token=True), 1),
        (byte_level_keys(pre="llama-bpe"), 1),
        (byte_level_keys(pre="llama-bpe", add_bos_token=False), 0),
        (byte_level_keys(pre="lfm2"), 1),
        (byte_level_keys(pre="glm4"), 0),
        (sentencepiece_keys(), 1),
    ],
)
def test_a_text_gets_at_most_one_bos(tmp_path, keys, count):
    tokenizer = gguf_tokenizer(tmp_path, keys, template="{{ messages[0].content }}")
    assert tokenizer.encode_ids("a").count(1) == tokenizer.encode_chat(HELLO).count(1) == count
    assert tokenizer.encode_ids(tokenizer.get_bos_token() * 2).count(1) == 2
    tokenizer.set_chat_template("{{ bos_token }}{{ messages[0].content }}")
    assert tokenizer.encode_chat(HELLO).count(1) == 1
    assert tokenizer.encode_ids(tokenizer.apply_chat_template(HELLO, True)).count(1) == 1


@pytest.mark.parametrize(
    ("extra", "keys", "expected"),
    [
        ({"<|eot_id|>": 3, "<|start_header_id|>": 3}, {}, {"<|eot_id|>"}),
        ({"<done>": 3}, {"eom_token_id": VOCAB_SIZE, "eot_token_id": 2**32 - 1}, {"<done>"}),
        ({"</s>": 1, "<end_of_turn>": 1}, {}, {"<end_of_turn>"}),
        ({"</s>": 4, "<|end|>": 3}, {}, {"</s>", "<|end|>"}),
        ({"</s>": 4, "<eos>": 3}, {}, {"<eos>"}),
        ({"<|end|>": 3, "<|return|>": 3, "<|call|>": 3}, {}, {"<|return|>", "<|call|>"}),
        ({"<|end|>": 3, "<|return|>": 3, "<|call|>": 3}, {"eot_token_id": VOCAB_SIZE}, {"<|return|>", "<|call|>"}),
        ({"<|user|>": 3, "<|observation|>": 4}, {}, {"<|user|>", "<|observation|>"}),
        ({"<|user|>": 3, "<|end|>": 3}, {}, {"<|end|>"}),
        ({"<done>": 3}, {"eos_token_ids": [2, VOCAB_SIZE, 10**6]}, {"<done>"}),
    ],
)
def test_the_end_of_generation_set(tmp_path, extra, keys, expected):
    tokenizer = gguf_tokenizer(tmp_path, byte_level_keys(extra, **keys))
    texts = {tokenizer.token_bytes(token).decode() for token in tokenizer.stop_token_ids}
    assert texts == {"<|endoftext|>", "<|im_end|>", *expected}
    assert tokenizer.stop_token_ids <= tokenizer.control_token_ids


@pytest.mark.parametrize(
    ("architecture", "stored", "meant"),
    [
        ("gptoss", "default", "gpt-4o"),
        ("mistral3", None, "tekken"),
        ("nemotron_h_moe", "default", "tekken"),
        ("lfm2", "default", "lfm2"),
        ("qwen35", "default", "qwen35"),
        ("mistral3", "tekken-num3", "tekken-num3"),
    ],
)
def test_the_pre_tokenizer_that_ollama_did_not_name(tmp_path, caplog, architecture, stored, meant):
    found = gguf_tokenizer(tmp_path, byte_level_keys(pre=stored), other_keys={"general.architecture": architecture})
    assert found.definition == gguf_tokenizer(tmp_path, byte_level_keys(pre=meant)).definition
    assert "does not say" not in caplog.text


def test_a_guessed_pre_tokenizer_is_warned_of(tmp_path, caplog):
    gguf_tokenizer(tmp_path, byte_level_keys(pre=None))
    assert "does not say how its text is split" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "viking"}, "pre-tokenizer 'viking'.*tokenizer="),
        ({"model": "rwkv"}, "kind 'rwkv'"),
        ({"model": None}, "holds no tokenizer"),
        ({"tokens": None}, "lacks 'tokenizer.ggml.tokens'"),
        ({"tokens": [1, 2]}, "not an array of str"),
        ({"tokens": ["a", "a"], "token_type": None}, "'a' appears twice"),
        ({"token_type": [1]}, "1 entries for 384 tokens"),
        ({"add_bos_token": "yes"}, "add_bos_token is 'yes'"),
        ({"merges": ["z z"]}, "lacks 'zz'"),
        ({"merges": ["t h e"]}, "damaged"),
    ],
)
def test_a_vocabulary_that_cannot_be_used(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        gguf_tokenizer(tmp_path, byte_level_keys({}, **changes)).encode_ids("a")
