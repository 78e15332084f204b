import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from relume.sources.resolve import resolve
from relume.text.incremental import IncrementalDecoder
from relume.text.spec import TokenizerSpec, read_tokenizer_spec
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ConfigError, InputError
from relume.types.tensor import Tensor
from tests.support.tiny_tokenizer import VOCAB_SIZE
from tests.support.vocabularies import byte_level_keys, gguf_tokenizer, sentencepiece_keys, write_vocabulary

TEXTS = ["Why is the sky blue?", "é"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    keys = byte_level_keys(add_bos_token=True, padding_token_id=2)
    return write_vocabulary(tmp_path_factory.mktemp("tokenizer") / "v.gguf", keys)


@pytest.fixture(scope="module")
def tokenizer(path):
    return Tokenizer(path)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return gguf_tokenizer(tmp_path_factory.mktemp("tokenizer"), sentencepiece_keys())


@pytest.mark.parametrize("texts", [[TEXTS], [TEXTS, TEXTS[::-1]]], ids=["single", "pairs"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_special_tokens": False, "padding_side": "right"},
        {"max_length": 5, "truncation": True},
        {"max_length": 40, "pad_to_max_length": True},
    ],
)
def test_padding_and_truncation_are_those_of_transformers(tmp_path, tokenizer, texts, options):
    (tmp_path / "t.json").write_text(tokenizer.definition, encoding="utf-8")
    reference = PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "t.json"), pad_token="<|im_end|>")
    theirs = {"padding_side": "left", **options}
    expected = reference(*texts, padding="max_length" if theirs.pop("pad_to_max_length", False) else True, **theirs)
    found = tokenizer.encode(*texts, **options)
    assert found.input_ids.data.dtype == found.attention_mask.data.dtype == np.int64
    assert found.input_ids.data.tolist() == expected["input_ids"]
    assert found.attention_mask.data.tolist() == expected["attention_mask"]


def test_call_forms(tokenizer):
    def ids(*args, **options):
        return tokenizer.encode(*args, **options).input_ids.data.tolist()

    a, b = (tokenizer.encode_ids(text) for text in "ab")
    assert ids("a") == ids(["a"]) == ids(prompt="a") == [a]
    assert ids("a", False) == [a[1:]]
    assert ids(["a"], ["a", "b"]) == ids([["a", "a"], ["a", "b"]]) == [a + a, a + b]
    assert ids([]) == []


def test_decoding_forms(tokenizer):
    ids = tokenizer.encode_ids("é a")
    assert tokenizer.decode(ids) == tokenizer.decode(np.array(ids)) == "é a"
    assert tokenizer.decode(ids, skip_special_tokens=False) == "<|im_start|>é a"
    assert tokenizer.decode([ids, []]) == ["é a", ""]
    assert tokenizer.decode(Tensor([ids])) == ["é a"]
    assert tokenizer.decode(tokenizer.encode(TEXTS).input_ids) == TEXTS
    assert tokenizer.decode([]) == ""


def test_vocabulary(tokenizer, sentencepiece):
    assert len(tokenizer.get_vocab_vector()) == len(tokenizer.get_vocab()) == VOCAB_SIZE
    assert [tokenizer.get_vocab()[b" the"]] == tokenizer.encode_ids(" the", add_special_tokens=False)
    assert (tokenizer.get_bos_token(), tokenizer.get_pad_token_id()) == ("<|im_start|>", 2)
    assert (sentencepiece.get_pad_token(), sentencepiece.get_pad_token_id()) == ("", -1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t.encode("a\udc80"), InputError, "lone surrogate, U.DC80, at character 1"),
        (lambda t: t.encode([1]), InputError, "must be text"),
        (lambda t: t.encode(None), InputError, "a text or a list"),
        (lambda t: t.encode(["a"] * 2, ["b"] * 3), InputError, "cannot pair 2 texts with 3"),
        (lambda t: t.encode("x x x", max_length=2), InputError, "max_length is 2"),
        (lambda t: t.encode("a", "b", max_length=1, truncation=True), InputError, "special tokens alone"),
        (lambda t: t.encode("a", truncation=True), ConfigError, "need max_length"),
        (lambda t: t.encode("a", padding_side="top"), ConfigError, "'left' or 'right'"),
        (lambda t: t.encode("a", max_lenght=3), ConfigError, "did you mean 'max_length'"),
        (lambda t: t.decode([VOCAB_SIZE]), InputError, "384 is outside the vocabulary"),
        (lambda t: t.decode([[1], [-1]]), InputError, "-1 is outside the vocabulary"),
        (lambda t: t.decode([0.5]), InputError, "must be integers"),
        (lambda t: Tokenizer("unread", add_second_input=True), ConfigError, "add_second_input"),
    ],
)
def test_bad_input(tokenizer, call, error, message):
    with pytest.raises(error, match=message):
        call(tokenizer)


def test_a_spec_survives_storage(path, tokenizer):
    source = resolve(path)
    spec = read_tokenizer_spec(source, source.open())
    restored = TokenizerSpec(spec.definition, json.loads(json.dumps(spec.settings)))
    assert restored == spec == read_tokenizer_spec(source)
    assert Tokenizer.from_spec(restored).encode_ids(TEXTS[0]) == tokenizer.encode_ids(TEXTS[0])


def test_a_raw_prompt_needs_no_jinja_and_no_thread_pool(path):
    program = (
        "import os, sys; from relume.text.tokenizer import Tokenizer\n"
        "threads = lambda: len(os.listdir('/proc/self/task')) if sys.platform == 'linux' else 0\n"
        "before = threads(); tokenizer = Tokenizer(sys.argv[1]); tokenizer.decode(tokenizer.encode(['a', 'b c']))\n"
        "print(threads() - before, {'jinja2', 'huggingface_hub'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True) == "0 set()\n"


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(ids=st.lists(st.integers(0, VOCAB_SIZE + 20), max_size=12), skip=st.booleans())
def test_any_ids_stream_to_the_text_of_their_bytes(tokenizer, sentencepiece, ids, skip):
    for each, prefix in ((tokenizer, b""), (sentencepiece, b" ")):
        shown = [token for token in ids if token < each.vocab_size and not (skip and token < 3)]
        expected = b"".join(map(each.token_bytes, shown)).removeprefix(prefix).decode(errors="replace")
        decoder = IncrementalDecoder(each, skip)
        assert "".join(map(decoder.push, ids)) + decoder.flush() == each.decode(shown, skip) == expected


def test_a_character_comes_whole_and_a_copy_goes_its_own_way(sentencepiece):
    decoder = IncrementalDecoder(sentencepiece)
    *start, last = sentencepiece.encode_ids("a🙂")
    assert [decoder.push(token) for token in start] == ["", "a", "", "", ""]
    assert decoder.copy().flush() == "\ufffd"
    assert (decoder.push(last), decoder.flush()) == ("🙂", "")
