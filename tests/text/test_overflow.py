import json

import pytest

import relume
from relume.text import overflow
from relume.text.codec import Codec
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ContextLengthError
from tests.support.tiny_tokenizer import write_hf_tokenizer
from tests.support.vocabularies import mixed_texts, outside_data

LONG = 1 << 22


@pytest.fixture
def encoded(monkeypatch):
    """The length of every text that was tokenised."""
    lengths, encode = [], Codec._encode_bare

    def counting(self, text, *args, **options):
        lengths.append(len(text))
        return encode(self, text, *args, **options)

    monkeypatch.setattr(Codec, "_encode_bare", counting)
    return lengths


@pytest.fixture(scope="module", params=["gpt-2", "llama-spm", "starcoder"])
def real(request):
    return Tokenizer(outside_data(f"vocab/{request.param}.gguf"))


def altered(folder, change):
    write_hf_tokenizer(folder)
    change(definition := json.loads((folder / "tokenizer.json").read_bytes()))
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return Tokenizer(folder)


@pytest.mark.parametrize("unit", ["Why is the sky blue? ", "a", " ", "=", "日本語", "7"])
def test_only_a_beginning_is_read(real, encoded, unit):
    with pytest.raises(ContextLengthError, match="maximum context length is 256 tokens"):
        real.refuse_overflow(unit * (LONG // len(unit)), 256)
    assert max(encoded) < LONG // 8


def test_a_text_that_just_fits_passes(real, encoded, monkeypatch):
    monkeypatch.setattr(overflow, "USUAL_TOKEN", 0)  # so that every text is sampled
    mixed = "".join(mixed_texts(800))
    for text in ("=" * 50_000, " " * 50_000, mixed + "-" * 50_000, "-" * 50_000 + mixed):
        tokens = len(real.encode_ids(text))
        encoded.clear()
        real.refuse_overflow(text, tokens)
        assert encoded


def test_ordinary_text_in_a_large_context_is_tokenised_once(tmp_path, encoded):
    altered(tmp_path, dict).refuse_overflow("Why is the sky blue? " * 25_000, 131_072)
    assert not encoded


def replacing(pattern):
    return lambda definition: definition.update(normalizer={"type": "Replace", "pattern": pattern, "content": ""})


def stripping(side):
    return lambda definition: definition["added_tokens"][2].update({side: True})


STRIP = {"type": "Strip", "strip_left": True, "strip_right": True}
BLANKS = " \n" * 40_000


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (replacing({"String": "x"}), "x" * 80_000 + "a"),
        (replacing({"Regex": r"\s{2,}"}), f"a{BLANKS}b"),
        (replacing({"Regex": "<!--.*-->"}), f"a<!--{'q' * 80_000}-->"),
        (lambda definition: definition.update(normalizer=STRIP), f"a{BLANKS}"),
        (stripping("lstrip"), f"a{BLANKS}<|im_end|>"),
        (stripping("rstrip"), f"<|im_end|>{BLANKS}a"),
    ],
    ids=["deleted", "collapsed", "comment", "stripped", "swallowed before", "swallowed after"],
)
def test_text_that_the_tokenizer_drops_does_not_count(tmp_path, change, text):
    tokenizer = altered(tmp_path, change)
    assert len(tokenizer.encode_ids(text)) <= 4
    tokenizer.refuse_overflow(text, 4)


@pytest.mark.parametrize("templated", [True, False])
def test_a_pipeline_refuses_early(tiny_llama, encoded, templated):
    with pytest.raises(relume.InputError, match="beginning alone"):
        relume.LLMPipeline(tiny_llama).generate("word " * 100_000, apply_chat_template=templated)
    assert sum(encoded) < 50_000
