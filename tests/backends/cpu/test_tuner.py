from itertools import cycle

import pytest

from relume.backends.cpu import _native, tuner
from relume.backends.cpu.operands import main_runs
from relume.backends.cpu.processor import Processor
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
    assert (tuning.streams, tuning.streamed_tiles, tuning.tile_tokens) == (4, 4, 4)


@pytest.mark.parametrize("kind", [TensorType.Q4_K, TensorType.F16])
def test_both_ways_to_load_are_timed_only_where_they_differ(backend, rng, monkeypatch, kind):
    tried = set()
    monkeypatch.setattr(tuner, "_trial", lambda processor, runs, tokens, tuning: tried.add(tuning.share_loads))
    monkeypatch.setattr(tuner, "fastest", lambda trials, seconds: 0)
    tuner.tune(backend.processor, main_runs([pack_matrix(backend, (kind, random_rows(rng, kind, 16, 256)[0]))]))
    differ = kind is TensorType.Q4_K and backend.processor.instruction_set in ("avx512", "avx512-bf16")
    assert tried == ({0, 1} if differ else {backend.processor.tuning.share_loads})


@pytest.mark.parametrize(
    ("cpu", "instruction_set", "streams", "share_loads"),
    [
        ("amd 1", "avx512", 1, 0),
        ("amd 1", "avx512-bf16", 1, 0),
        ("amd 1", "avx2", 3, 1),
        ("intel 1", "avx512-bf16", 3, 1),
    ],
)
def test_the_default_follows_the_cpu_whatever_the_precision(monkeypatch, cpu, instruction_set, streams, share_loads):
    monkeypatch.setattr(_native, "cpu_model", lambda: cpu)
    tuning = Processor(instruction_set, 1).tuning
    assert (tuning.streams, tuning.share_loads) == (streams, share_loads)
