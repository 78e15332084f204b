import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relume.sampling.answer import Answer
from relume.sampling.rules import Rules
from relume.text.incremental import IncrementalDecoder
from relume.text.tokenizer import Tokenizer
from relume.types.generation_config import GenerationConfig
from relume.types.statuses import GenerationFinishReason as Reason
from tests.support.work import assert_linear


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return Tokenizer(tiny_llama)


def answer_for(tokenizer, budget=99, trim=True, prompt=(5,), **fields):
    rules = Rules(GenerationConfig(max_new_tokens=budget, **fields), list(prompt), 384, 999, trim)
    return Answer(rules, IncrementalDecoder(tokenizer), None)


def stream(answer, tokens):
    pieces = []
    for token in tokens:
        if not answer.finish_reason:
            answer.append(token, -1.0)
            pieces += filter(None, [answer.take()])
    return pieces


def cut_by_the_book(text, stops, include, trim):
    for end in range(1, len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            kept = text[: end if include else end - max(map(len, found))]
            return kept.rstrip(" \n") if trim else kept, Reason.STOP
    return text, Reason.LENGTH


words = st.sampled_from(["the", " the", "t", "he", " ", "\n", "語", "🙂", "er"])
phrases = st.lists(words, min_size=1, max_size=3).map("".join)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(phrases, min_size=1, max_size=6), st.sets(phrases, max_size=3), st.booleans(), st.booleans())
def test_pieces_join_to_the_text_cut_at_a_stop_string_however_spelt(tokenizer, parts, stops, include, trim):
    tokens = [token for part in parts for token in tokenizer.encode_ids(part)]
    answer = answer_for(tokenizer, len(tokens), trim, stop_strings=stops, include_stop_str_in_output=include)
    pieces = stream(answer, tokens)
    text, reason = cut_by_the_book("".join(parts), stops, include, trim)
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == (text, reason)

    kept = [token for piece in pieces for token in piece.generated_ids]
    spelt = [b"".join(map(tokenizer.token_bytes, tokens[:count])) for count in range(len(tokens) + 1)]
    assert kept == tokens[: next(count for count, data in enumerate(spelt) if data.startswith(text.encode()))]
    assert pieces[-1].score == -len(kept) == -sum(len(piece.generated_log_probs) for piece in pieces)


def test_only_what_could_be_a_stop_string_is_held_back_and_a_stop_lets_it_go(tokenizer):
    answer = answer_for(tokenizer, stop_strings={"dog sleeps"})
    assert "".join(piece.text for piece in stream(answer, tokenizer.encode_ids("the lazy dog"))) == "the lazy"
    answer.finish(Reason.NONE)
    assert answer.take().text == " dog"


def test_an_echoed_prompt_leads_and_is_not_searched_for_stop_strings(tokenizer):
    prompt = tokenizer.encode_ids("one. two")
    answer = answer_for(tokenizer, prompt=prompt, stop_strings={"."})
    answer.echo([0.5] * len(prompt), [])
    pieces = stream(answer, tokenizer.encode_ids(" three. four"))
    assert "".join(piece.text for piece in pieces) == "one. two three"
    assert pieces[0].generated_ids[: len(prompt)] == prompt


def test_copies_go_their_own_ways(tokenizer):
    first = answer_for(tokenizer, budget=4)
    stream(first, tokenizer.encode_ids("🙂")[:3])
    second = first.copy()
    assert stream(first, tokenizer.encode_ids("🙂")[3:])[-1].text == "🙂"
    assert stream(second, tokenizer.encode_ids("🙃")[3:])[-1].text == "🙃"


@pytest.mark.parametrize("word", ["\n", " the"])
def test_text_that_is_held_back_or_not_taken_is_not_gone_through_again(tokenizer, word):
    def generate(count):
        answer = answer_for(tokenizer, count, stop_strings={"\n\nUser:"})
        for token in tokenizer.encode_ids(word)[-1:] * count:
            answer.append(token, -1.0)
        assert answer.take().text == tokenizer.decode(answer.tokens)

    assert_linear(generate, "sampling")
