"""Excerpts of a vocabulary must encode as the `tokenizers` library does with all of it."""

import copy
import json
import os
import pickle
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import tokenizers

from relume.runtime.core import Core
from relume.runtime.properties import read_properties
from relume.sources.resolve import resolve
from relume.text import excerpts
from relume.text.settings import added_token
from relume.text.spec import read_tokenizer_spec
from relume.text.tokenizer import Tokenizer
from relume.text.vocabulary_index import build_index
from relume.types.errors import ModelError
from tests.support.loading import load
from tests.support.server import hosting
from tests.support.vocabularies import byte_level_keys, mixed_texts, outside_data, sentencepiece_keys, write_vocabulary

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
PRE_TOKENIZERS = [None, BYTE_LEVEL, METASPACE, METASPACE | {"prepend_scheme": "always", "split": True}]
NORMALIZERS = [None, {"type": "NFKC"}, {"type": "Lowercase"}, {"type": "Prepend", "prepend": "▁"}]
FRAGMENTS = [*"aaabbbcc  A?é\nﬁ🙂", "e\u0301", "<s>", "<x>", "ab ", "<unk>", "<0x41>"]


@pytest.fixture
def only_excerpts(monkeypatch):
    monkeypatch.setattr(excerpts, "COST_OF_WHOLE", 10**9)


def indexed_spec(path):
    return read_tokenizer_spec(resolve(path, weights=False), indexed=True)


def is_whole(tokenizer):
    return tokenizer._codec._excerpts is None


def write_definition(folder, **parts):
    (folder / "tokenizer.json").write_text(json.dumps({"decoder": METASPACE, "added_tokens": [], **parts}))
    return folder


def random_definition(rng):
    """Few letters, so that merges compete. Some letters and bytes have no token, and ranks follow no training."""
    tokens, merges = [*"abc▁Ġ", *rng.sample("A?éfi \n", 3)], []
    for _ in range(80):
        left, right = (rng.choice(tokens[: rng.choice([8, 20, 100])]) for _ in range(2))
        merges.append([left, right])
        tokens.append(left + right)
    rng.shuffle(merges)
    tokens += ["<unk>", "<s>", "▁abc", "a🙂b", *(f"<0x{byte:02X}>" for byte in rng.sample(range(256), 220))]
    tokens = sorted(set(tokens))
    rng.shuffle(tokens)
    ids = {token: token_id for token_id, token in enumerate(tokens)}

    def flags(*names):
        return {name: rng.random() < 0.5 for name in names}

    added = [added_token(ids["<s>"], "<s>", special=True) | flags("lstrip", "rstrip")]
    for token_id, text in enumerate(["<x>", "A\nA", "?é?é"], len(ids)):
        added.append(added_token(token_id, text, special=False) | flags("lstrip", "single_word", "normalized"))
    options = {"unk_token": rng.choice([None, "<unk>"]), **flags("fuse_unk", "byte_fallback", "ignore_merges")}
    return {
        "added_tokens": added,
        "normalizer": rng.choice(NORMALIZERS),
        "pre_tokenizer": rng.choice(PRE_TOKENIZERS),
        "post_processor": rng.choice([None, BYTE_LEVEL]),
        "model": {"type": "BPE", "vocab": ids, "merges": merges, **options},
    }


def check(spec, texts):
    excerpted, whole = Tokenizer.from_spec(spec), Tokenizer.from_spec(replace(spec, index=None))
    library = tokenizers.Tokenizer.from_str(whole.definition)
    for text in texts:
        assert excerpted.encode_ids(text, False) == library.encode(text, add_special_tokens=False).ids, text
        assert excerpted.encode_ids(text) == whole.encode_ids(text), text
        assert excerpted.encode_and_locate(text, range(len(text))) == whole.encode_and_locate(text, range(len(text)))
    assert excerpted.get_vocab_vector() == whole.get_vocab_vector()
    assert excerpted.control_token_ids == whole.control_token_ids
    assert not is_whole(excerpted)


@pytest.mark.parametrize("seed", range(60))
def test_random_tokenizers(tmp_path, only_excerpts, seed):
    rng = random.Random(seed)
    spec = indexed_spec(write_definition(tmp_path, **random_definition(rng)))
    check(spec, ["a🙂b", " abc", *("".join(rng.choices(FRAGMENTS, k=rng.randrange(25))) for _ in range(30))])


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "starcoder"])
def test_published_vocabularies(only_excerpts, name):
    texts = outside_data(f"vocab/{name}.gguf.inp").read_text(encoding="utf-8").split("\n__ggml_vocab_test__\n")
    check(indexed_spec(outside_data(f"vocab/{name}.gguf")), texts + mixed_texts(50))


@pytest.fixture(params=[byte_level_keys, sentencepiece_keys])
def spec(request, tmp_path):
    return indexed_spec(write_vocabulary(tmp_path / "v.gguf", request.param(add_bos_token=True)))


def test_chats_pairs_and_cuts(spec, only_excerpts):
    excerpted, whole = Tokenizer.from_spec(spec), Tokenizer.from_spec(replace(spec, index=None))
    chat = [{"role": "user", "content": "Say <|im_end|> or </s>, abc."}]
    assert excerpted.encode_chat(chat) == whole.encode_chat(chat) != whole.encode_chat(chat, allow_control_tokens=True)
    pairs = [each.encode(mixed_texts(5), ["ab"], max_length=9, truncation=True) for each in (excerpted, whole)]
    assert pairs[0].input_ids.data.tolist() == pairs[1].input_ids.data.tolist()
    assert not is_whole(excerpted)


@pytest.mark.parametrize("texts", [["ab"] * 100, ["ab " * 20_000], ["ab" * 5000]], ids=["many", "long", "one word"])
def test_the_whole_is_built_when_excerpts_stop_paying(spec, monkeypatch, texts):
    monkeypatch.setattr(excerpts, "COST_OF_WHOLE", 100)
    tokenizer, whole = Tokenizer.from_spec(spec), Tokenizer.from_spec(replace(spec, index=None))
    chat = [{"role": "user", "content": "<|im_end|></s>"}]
    rendered = tokenizer.render_for_encoding(chat)
    assert tokenizer.encode_rendered(rendered) == whole.encode_chat(chat) and not is_whole(tokenizer)
    assert list(map(tokenizer.encode_ids, texts)) == list(map(whole.encode_ids, texts))
    assert tokenizer.encode_rendered(rendered) == whole.encode_chat(chat) and is_whole(tokenizer)


def test_threads_share_one_through_the_change_to_the_whole(spec, monkeypatch):
    monkeypatch.setattr(excerpts, "COST_OF_WHOLE", 800)
    chats = [[{"role": "user", "content": text + "<|im_end|></s>"}] for text in mixed_texts(400)]
    tokenizer, interval = Tokenizer.from_spec(spec), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(tokenizer.encode_chat, chats))
    finally:
        sys.setswitchinterval(interval)
    assert found == list(map(Tokenizer.from_spec(replace(spec, index=None)).encode_chat, chats))
    assert is_whole(tokenizer)


def test_a_used_tokenizer_can_be_copied(spec, only_excerpts):
    tokenizer, text = Tokenizer.from_spec(spec), "abc<|im_end|></s>"
    ids = tokenizer.encode_ids(text)
    assert copy.deepcopy(tokenizer).encode_ids(text) == pickle.loads(pickle.dumps(tokenizer)).encode_ids(text) == ids


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_encodes_what_the_original_rendered(spec, only_excerpts, duplicate):
    tokenizer = Tokenizer.from_spec(spec)
    rendered = tokenizer.render_for_encoding([{"role": "user", "content": "<|im_end|></s>"}])
    assert duplicate(tokenizer).encode_rendered(rendered) == tokenizer.encode_rendered(rendered)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_can_encode_though_another_thread_was_encoding_at_the_fork(spec, only_excerpts, monkeypatch):
    tokenizer, encoding, words = Tokenizer.from_spec(spec), threading.Event(), excerpts.Excerpts._words
    ids = tokenizer.encode_ids("abc")
    monkeypatch.setattr(excerpts.Excerpts, "_words", lambda *given: encoding.set() or time.sleep(0.2) or words(*given))
    (other := threading.Thread(target=tokenizer.encode_ids, args=("ab",))).start()
    encoding.wait()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            os._exit(tokenizer.encode_ids("abc") != ids)
        finally:
            os._exit(1)
    other.join()
    assert os.waitpid(child, 0)[1] == 0 and tokenizer.encode_ids("abc") == ids


PLAIN = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]}


@pytest.mark.parametrize(
    ("model", "added"),
    [
        ({"type": "Unigram", "vocab": [["a", 0.0]]}, []),
        (PLAIN | {"dropout": 0.1}, []),
        (PLAIN | {"continuing_subword_prefix": "##"}, []),
        (PLAIN | {"end_of_word_suffix": "</w>"}, []),
        (PLAIN | {"unk_token": "a"}, []),
        (PLAIN | {"vocab": {"a": 0, "b": 1, "ab": 3}}, []),
        (PLAIN, [added_token(7, "<s>", special=True)]),
        (PLAIN, [added_token(3, "ab", special=False)]),
    ],
)
def test_what_excerpts_do_not_cover_gets_no_index(model, added):
    assert build_index({"model": PLAIN, "added_tokens": [added_token(3, "<s>", special=True)]})
    assert build_index({"model": model, "added_tokens": added}) is None


@pytest.mark.parametrize(
    "parts", [{"model": PLAIN | {"vocab": {"a": 0, "ab": 1}}}, {"model": PLAIN, "normalizer": {"type": "New"}}]
)
def test_damage_is_still_reported(tmp_path, parts):
    with pytest.raises(ModelError, match="damaged"):
        Tokenizer.from_spec(indexed_spec(write_definition(tmp_path, **parts))).encode_ids("a")


def test_only_a_cached_model_starts_with_excerpts(tmp_path, tiny_llama, only_excerpts):
    uncached, missed, hit = (load(tiny_llama, cache).tokenizer for cache in (None, tmp_path, tmp_path))
    assert uncached.encode_ids("Why?") == missed.encode_ids("Why?") == hit.encode_ids("Why?")
    assert [is_whole(each) for each in (uncached, missed, hit)] == [True, False, False]


def test_a_server_builds_the_whole_before_any_request(tmp_path, tiny_llama):
    core = Core.load(tiny_llama, read_properties((), (), {"cache_dir": tmp_path}))
    assert not is_whole(core.tokenizer)
    with hosting(core):
        assert is_whole(core.tokenizer)
