"""Beam search on tables of probabilities. The engine's tests compare it with transformers."""

import math

import numpy as np
import pytest

from relume.text.tokenizer import Tokenizer
from relume.types.statuses import GenerationFinishReason as Reason
from relume.types.statuses import StopCriteria
from tests.support.fake_engine import FakeModel, add, fake_engine, finish, generate

END = 0
# The probabilities of the next token, by the last.
TABLE = np.array([[0.25, 0.25, 0.25, 0.25], [0.05, 0.15, 0.45, 0.35], [0.4, 0.1, 0.2, 0.3], [0.9, 0.02, 0.03, 0.05]])


def engine_for(table=TABLE):
    return fake_engine(FakeModel(len(table), script=lambda tokens: np.log(table[tokens[-1]])))


def search(**fields):
    fields = {"num_beams": 2, "num_return_sequences": 2, "stop_token_ids": {END}, **fields}
    return generate(engine_for(), [1], **fields).results()


def test_it_finds_what_greedy_decoding_misses():
    best, second = search(max_new_tokens=2)
    assert (best.generated_ids, best.finish_reason, second.generated_ids) == ([3, END], Reason.STOP, [2, END])
    assert best.generated_log_probs == pytest.approx(np.log([0.35, 0.9]))
    assert (best.score, second.score) == pytest.approx((math.log(0.35 * 0.9) / 2, math.log(0.45 * 0.4) / 2))


def test_a_later_group_pays_for_an_earlier_groups_token():
    def scores(penalty):
        outputs = search(max_new_tokens=1, num_beam_groups=2, diversity_penalty=penalty)
        return [(output.generated_ids, pytest.approx(output.score)) for output in outputs]

    assert scores(0.1) == [([2], math.log(0.45)), ([2], math.log(0.45) - 0.1)]
    assert scores(1.0) == [([2], math.log(0.45)), ([3], math.log(0.35))]


def test_stop_criteria_and_length_penalty():
    def steps(criteria):
        engine = engine_for()
        fields = {"stop_token_ids": {END}, "length_penalty": 1.5, "stop_criteria": criteria}
        add(engine, [1], num_beams=2, max_new_tokens=30, **fields)
        return finish(engine)

    assert steps(StopCriteria.EARLY) == 2 < steps(StopCriteria.NEVER)
    assert steps(StopCriteria.HEURISTIC) < steps(StopCriteria.NEVER)
    assert len(search(length_penalty=4.0, stop_criteria=StopCriteria.NEVER)[0].generated_ids) > 2
    assert search(length_penalty=1e6)[0].score == 0


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_ngram_of_prompt_and_output_repeats(size):
    prompt = [1, 2, 4, 1]
    for output in generate(
        fake_engine(), prompt, num_beams=3, num_return_sequences=3, no_repeat_ngram_size=size
    ).results():
        tokens = prompt + output.generated_ids
        ngrams = [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]
        assert len(tokens) == 12 and all(ngrams.count(ngram) == 1 for ngram in ngrams[len(prompt) - size + 1 :])


def test_min_new_tokens_ignore_eos_and_logit_bias_are_honoured():
    assert all(END not in output.generated_ids[:4] for output in search(min_new_tokens=4))
    assert {(len(output.generated_ids), output.finish_reason) for output in search(ignore_eos=True)} == {
        (8, Reason.LENGTH)
    }
    assert all(3 not in output.generated_ids for output in search(logit_bias={3: -50.0}))


def test_a_stop_string_finishes_a_beam(tiny_llama):
    tokenizer = Tokenizer(tiny_llama)
    engine = fake_engine(FakeModel(384, tokenizer=tokenizer))
    fields = {"num_beams": 3, "num_return_sequences": 3, "stop_strings": {"e"}, "max_new_tokens": 40}
    outputs = generate(engine, [5], text=True, **fields).results()
    assert all(output.finish_reason == Reason.STOP and "e" not in output.text for output in outputs)
