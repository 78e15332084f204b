import pytest

from relume.text import long_texts
from relume.text.codec import Codec
from relume.text.tokenizer import Tokenizer
from tests.support.vocabularies import byte_level_keys, gguf_tokenizer, mixed_texts, outside_data, sentencepiece_keys

TEXT = "".join(mixed_texts(400)) + "ab <s>a<|im_end|> " * 50 + "7" * 700 + " " * 700 + "abc.\n\n"


@pytest.fixture(params=[byte_level_keys, sentencepiece_keys, "llama-spm", "starcoder"])
def tokenizer(request, tmp_path):
    if isinstance(request.param, str):
        return Tokenizer(outside_data(f"vocab/{request.param}.gguf"))
    return gguf_tokenizer(tmp_path, request.param())


def test_the_pieces_give_the_tokens_of_the_whole(tokenizer, monkeypatch):
    whole = tokenizer.encode_ids(tokenizer.escape_control_tokens(TEXT), False)
    lengths, encode = [], Codec.encode
    monkeypatch.setattr(
        Codec, "encode", lambda self, texts, *rest: lengths.append(len(texts[0])) or encode(self, texts, *rest)
    )
    monkeypatch.setattr(long_texts, "PIECE", 50)
    assert list(long_texts.encode_long_text(tokenizer, TEXT)) == whole
    assert max(lengths) < len(TEXT) / 3
