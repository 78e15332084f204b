"""Tokens drawn on the device against those that the host draws from the same logits."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from relume.backends.backend import Draw, Drawn
from relume.sampling.draw import draw


def read(backend, logits, draws):
    return backend.read_logits(backend.steps.run(lambda ops, rows: rows, [logits]), draws)


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("together", [False, True])
def test_draws_are_the_hosts(backend, ties, together, rng):
    settings = product([1e-30, 0.7, 1.5], [0, 1, 7, 40, 2**63], [1.0, 0.9, 0.3], [0.0, 0.1])
    draws = [Draw(*each, point) for each in settings for point in (0.0, *rng.random(3))]
    logits = rng.standard_normal((len(draws), 300), np.float32) * 2
    logits[:, ::11] = -np.inf
    if ties:
        logits = np.round(logits * 2) / 2 + 0.0
    step = len(draws) if together else 4
    results = [each for at in range(0, len(draws), step) for each in read(backend, logits[at:], draws[at : at + step])]
    for row, asked, result in zip(logits, draws, results, strict=True):
        token, log_prob = draw(row.copy(), SimpleNamespace(**asked._asdict()), asked.point)
        assert result == (token, pytest.approx(log_prob, abs=1e-4)), asked


@pytest.mark.parametrize("asked", [Draw(1.0), Draw(1.0, 2), Draw(1.0, 4), Draw(1.0, 0, 0.999), Draw(1.0, min_p=0.1)])
def test_the_last_point_takes_the_last_token_with_weight(backend, asked):
    logits = np.array([[-np.inf, 1, 0, -np.inf, -np.inf]], np.float32)
    assert read(backend, logits, [asked._replace(point=1 - 2**-53)])[0].token == 2


def test_greedy_takes_the_lowest_of_equals_and_other_rows_come_whole(backend):
    logits = np.array([[0, 3, 3], [1, 2, 3], [0, np.nan, 5], [np.inf, 0, 0], [-np.inf] * 3, [9, 9, 9]], np.float32)
    best, *rows = read(backend, logits, [Draw(), None, Draw(), Draw(1.0), Draw()])
    assert best == Drawn(1, 0.0)
    np.testing.assert_array_equal(rows, logits[1:5])
