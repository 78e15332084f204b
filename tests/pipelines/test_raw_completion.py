"""With a SentencePiece tokenizer, whose decoding takes a space off the start of a text."""

import pytest
import tokenizers

import relume
from tests.support.vocabularies import gguf_tokenizer, sentencepiece_keys

WORD = 261  # "▁a"
FORCED = {"max_new_tokens": 2, "logit_bias": {WORD: 100}}


@pytest.fixture(scope="module")
def pipe(tiny_llama, tmp_path_factory):
    tokenizer = gguf_tokenizer(tmp_path_factory.mktemp("tokenizer"), sentencepiece_keys())
    return relume.LLMPipeline(tiny_llama, tokenizer=tokenizer)


def test_prompt_and_answer_join_up_to_the_text_of_all_the_tokens(pipe):
    library = tokenizers.Tokenizer.from_str(pipe.get_tokenizer().definition)
    whole = library.decode([*library.encode("ab").ids, WORD, WORD])
    pieces = []
    ours = pipe.generate("ab", streamer=pieces.append, apply_chat_template=False, **FORCED)
    assert "ab" + ours == "ab" + "".join(pieces) == whole == "ab a a"
    assert pipe.generate("ab", apply_chat_template=False, echo=True, **FORCED) == "ab a a"


def test_a_stop_string_sees_that_space(pipe):
    stops = {"stop_strings": {" a"}, "include_stop_str_in_output": True}
    assert pipe.generate([1, WORD], **stops, **FORCED).tokens == [[WORD]]


def test_an_answer_in_a_chat_starts_without_it(pipe):
    assert pipe.generate("ab", **FORCED) == "a a"
