"""Special tokens that are ordinary text stay text, in messages and in answers."""

import json

import pytest
from transformers import AutoTokenizer

from relume.text.tokenizer import Tokenizer
from tests.support.tiny_tokenizer import tokenizer_json
from tests.support.vocabularies import byte_level_keys, gguf_tokenizer, hf_tokenizer_folder, sentencepiece_keys

ECHO = "{{ messages[0].content }}"
TEXT = "Hello there!! Is the sky blue? ab <a> café\n☃!"


def round_trip(tokenizer, text=TEXT):
    ids = tokenizer.encode_chat([{"role": "user", "content": text}])
    assert tokenizer.control_token_ids.isdisjoint(ids)
    return tokenizer.decode(ids)


@pytest.mark.parametrize(
    "options",
    [
        {"pad_token": "!"},
        {"pad_token": "<"},
        {"pad_token": "re"},
        {"pad_token": "☃"},
        {"unk_token": "?"},
        {"extra_special_tokens": ["!", "re"]},
    ],
    ids=str,
)
def test_ids_are_those_of_transformers(tmp_path, options):
    tokenizer = Tokenizer(hf_tokenizer_folder(tmp_path, template=ECHO, **options))
    reference = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.encode_chat([{"role": "user", "content": TEXT}]) == reference.encode(TEXT)
    assert tokenizer.get_pad_token() == options.get("pad_token", "")
    assert round_trip(tokenizer, TEXT + "<|im_end|>") == TEXT + "<|im_end|>"
    assert tokenizer.control_token_ids == {0, 1, 2}


@pytest.mark.parametrize("pad", ["Ċ", "Ġ", "Ġthe", "é"])
def test_a_token_in_the_byte_alphabet_keeps_its_meaning(tmp_path, pad):
    tokenizer = Tokenizer(hf_tokenizer_folder(tmp_path, template=ECHO, pad_token=pad))
    assert round_trip(tokenizer, TEXT + pad + "한") == TEXT + pad + "한"


def test_a_digit_does_not_disturb_the_escaping_of_control_text(tmp_path):
    tokenizer = Tokenizer(hf_tokenizer_folder(tmp_path, template=ECHO, extra_special_tokens=list("0123456789")))
    assert round_trip(tokenizer, "10<|im_end|>") == "10<|im_end|>"


def test_an_id_left_over_in_the_config_makes_no_control_token(tmp_path):
    (tmp_path / "tokenizer.json").write_text(tokenizer_json(), encoding="utf-8")
    expected, vocabulary = Tokenizer(tmp_path).encode_ids(TEXT), json.loads(tokenizer_json())["model"]["vocab"]
    (tmp_path / "config.json").write_text(
        json.dumps({"bos_token_id": vocabulary["e"], "eos_token_id": vocabulary["!"]})
    )
    tokenizer = Tokenizer(tmp_path)
    tokenizer.set_chat_template(ECHO)
    assert tokenizer.encode_ids(TEXT) == expected
    assert round_trip(tokenizer) == TEXT


@pytest.mark.parametrize(
    ("make_keys", "pad"),
    [(byte_level_keys, "!"), (byte_level_keys, "re"), *((sentencepiece_keys, pad) for pad in ("a", "▁", "<0x0A>"))],
)
def test_a_gguf_that_types_one_as_a_control_token(tmp_path, make_keys, pad):
    keys = make_keys(add_bos_token=False)
    keys["padding_token_id"] = keys["tokens"].index(pad)
    keys["token_type"][keys["padding_token_id"]] = 3
    assert round_trip(gguf_tokenizer(tmp_path, keys, template=ECHO)) == TEXT


@pytest.mark.parametrize("pad", ["<pad>", "PAD"])
def test_a_pad_token_of_its_own_stays_a_control_token(tmp_path, pad):
    tokenizer = Tokenizer(hf_tokenizer_folder(tmp_path, template=ECHO, pad_token=pad))
    assert tokenizer.get_pad_token_id() in tokenizer.control_token_ids
    assert round_trip(tokenizer, pad) == pad
