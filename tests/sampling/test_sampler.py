import math
from collections import Counter

import numpy as np
import pytest

from relume.sampling.answer import Answer
from relume.sampling.draw import draw, uniform
from relume.sampling.logits import likeliest
from relume.sampling.rules import Rules
from relume.sampling.sampler import Sampler
from relume.types.generation_config import GenerationConfig
from relume.types.statuses import GenerationFinishReason as Reason

LAST_POINT = math.nextafter(1, 0)


def row(*values):
    return np.array(values, np.float32)


def sampled(logits, steps, prompt=(0,), **fields):
    config = GenerationConfig(max_new_tokens=steps, **fields)
    sampler = Sampler(Answer(Rules(config, list(prompt), len(logits), 100), None, None), 0)
    while not sampler.answer.finish_reason:
        sampler.choose(row(*logits))
    return sampler.answer.take()


def by_the_book(logits, config):
    """The filtered distribution, with a full sort in float64."""
    ids = np.argsort(-logits, kind="stable")[: min(config.top_k or len(logits), len(logits))]
    probabilities = np.exp((logits[ids].astype(float) - logits.max()) / config.temperature)
    probabilities /= probabilities.sum()
    kept = probabilities >= config.min_p * probabilities[0]
    kept &= probabilities.cumsum() - probabilities <= config.top_p
    return dict(zip(ids[kept].tolist(), probabilities[kept] / probabilities[kept].sum(), strict=True))


@pytest.mark.parametrize("spread", [0.5, 4.0])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"top_k": 0, "temperature": 0.5},
        {"top_k": 7},
        {"top_p": 0.6},
        {"top_p": 0.9995},
        {"min_p": 0.2},
        {"top_k": 40, "top_p": 0.8, "min_p": 0.05, "temperature": 1.5},
        {"top_p": 0.99, "min_p": 0.3},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(spread, fields):
    logits = np.round(np.random.default_rng(3).standard_normal(700, np.float32) * spread, 1)  # with many ties
    config, points = GenerationConfig(do_sample=True, **fields), 1000
    expected = by_the_book(logits, config)
    draws = Counter(draw(logits, config, (point + 0.5) / points) for point in range(points))
    for (token, log_prob), count in draws.items():
        assert log_prob == pytest.approx(math.log(expected[token]), abs=1e-5)
        assert abs(count - points * expected[token]) <= 1
    assert {token for token, share in expected.items() if share > 1.01 / points} <= {token for token, _ in draws}


def test_top_p_keeps_the_shortest_run_strictly_above_it():
    assert draw(row(0, 0, 0, 0), GenerationConfig(top_p=0.5), LAST_POINT) == (2, math.log(1 / 3))


@pytest.mark.parametrize("fields", [{}, {"top_k": 300}, {"top_p": 0.9999999}, {"temperature": 1e38}], ids=str)
def test_a_banned_token_is_never_drawn(fields):
    logits = np.full(1000, -np.inf, np.float32)
    logits[[300, 301, 700]] = 0.1, 0.3, 0.2
    assert {draw(logits, GenerationConfig(**fields), point)[0] for point in (0, 0.5, LAST_POINT)} == {300, 301, 700}


def test_a_tiny_temperature_is_greedy():
    assert draw(row(1, 3, 2), GenerationConfig(temperature=1e-300), 0.99) == (1, 0)


def test_the_random_numbers_are_uniform_and_stable():
    points = [uniform(seed, sample, position) for seed in range(20) for sample in range(20) for position in range(20)]
    assert len(set(points)) == len(points)
    assert np.abs(np.histogram(points, 10, (0, 1))[0] - 800).max() < 110  # four standard deviations
    assert uniform(0, 0, 0) == 0.42098526545066806  # a seed gives the same text in every release


def test_ties_go_to_the_lowest_id():
    assert sampled([0, 5, 5], 1).generated_ids == [1]
    assert list(likeliest(row(1, 2, 1, 2, 1), 3).items()) == [(1, 2), (3, 2), (0, 1)]


@pytest.mark.parametrize(
    ("logits", "fields", "tokens"),
    [
        ([4, 3, 1], {"repetition_penalty": 2.0}, [1, 0, 0, 0]),  # the prompt counts, and each token once
        ([-1, -1.5, -9], {"repetition_penalty": 2.0}, [1, 0, 0, 0]),
        ([4, 3, 1], {"repetition_penalty": 2.0, "repetition_window": 1}, [1, 0, 1, 0]),
        ([4, 3, 1], {"repetition_penalty": 2.0, "repetition_window": 2}, [1, 0, 0, 1]),
        ([4, 3, 1], {"repetition_penalty": 2.0, "repetition_window": 0}, [0, 0, 0, 0]),
        ([-1, -1.5, -9], {"presence_penalty": 1.0}, [0, 1, 0, 0]),  # the prompt does not count
        ([-1, -2.5, -9], {"frequency_penalty": 1.0}, [0, 0, 1, 0]),
        ([4, 3, 1], {"logit_bias": {2: 2.5, 0: -math.inf}}, [2, 2, 2, 2]),
        ([4, 3, 1], {"stop_token_ids": {0, 1}, "min_new_tokens": 2}, [2, 2, 0]),
        ([4, 3, 1], {"stop_token_ids": {0}, "ignore_eos": True}, [0, 0, 0, 0]),
    ],
)
def test_transforms(logits, fields, tokens):
    assert sampled(logits, 4, **fields).generated_ids == tokens


def test_a_stop_token_in_the_last_slot_is_a_stop():
    assert sampled([1, 0], 1, stop_token_ids={0}).finish_reason == Reason.STOP


def test_what_the_score_holds():
    logits = np.log([0.5, 0.3, 0.2])
    assert sampled(logits, 3).score == 0
    assert sampled(logits, 3, do_sample=True, top_k=1).score == 0
    raw = sampled(logits, 3, logprobs=2, logit_bias={2: 9.0})
    assert raw.score == pytest.approx(3 * math.log(0.2))
    assert raw.top_log_probs == [pytest.approx({0: math.log(0.5), 1: math.log(0.3)})] * 3
