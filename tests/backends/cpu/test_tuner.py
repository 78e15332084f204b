from itertools import cycle

import pytest

from relume.backends.cpu import tuner
from relume.backends.cpu.operands import main_runs
from relume.formats.tensors import TensorType
from tests.support.kernels import pack_matrix, random_rows


def choose(durations, seconds=1000.0):
    """Each trial takes its durations in turn, on a clock of our own. Gives the choice and the time that it took."""
    now = [0.0]

    def trial(own):
        own = cycle(own)
        return lambda: now.append(now[-1] + next(own))

    return tuner.fastest([trial(own) for own in durations], seconds, lambda: now[-1]), now[-1]


@pytest.mark.parametrize(
    ("durations", "expected"),
    [
        ([[1.0], [0.9], [0.8], [1.2]], 2),
        ([[1.0], [0.98]], 0),
        ([[1.0], [0.1, 1.1, 1.1]], 0),
        ([[1.0], [5.0, 0.9, 0.9]], 1),
    ],
    ids=["the best", "no clear win", "a lucky moment", "a busy moment"],
)
def test_only_a_clear_and_steady_win_replaces_the_default(durations, expected):
    assert choose(durations)[0] == expected


def test_a_slow_cpu_stops_on_time_and_keeps_the_default():
    assert choose([[1.0], [0.5]], seconds=4) == (0, 4.0)


def test_every_candidate_runs_on_the_main_type_and_each_stage_builds_on_the_last(backend, rng, monkeypatch):
    shapes = [(TensorType.Q4_K, 40, 256), (TensorType.F16, 16, 32), (TensorType.Q4_K, 16, 768)]
    matrices = [pack_matrix(backend, (kind, random_rows(rng, kind, *shape)[0])) for kind, *shape in shapes]
    runs = main_runs([*matrices, backend.vector(rng.random(4))])
    assert [(run.type, run.rows, run.columns) for run in runs] == shapes[::2]

    def last(trials, seconds):
        for trial in trials:
            trial()
        return len(trials) - 1

    monkeypatch.setattr(tuner, "fastest", last)
    tuning = tuner.tune(backend.processor, runs)
    assert (tuning.streams, tuning.streamed_tiles) == (4, 4)
    assert tuning.share_loads != backend.processor.tuning.share_loads
