"""Times a few settings of the matrix products on a model's own weights, and keeps those that clearly win."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np

from relume.backends.cpu.operands import PanelRun, RowCount
from relume.backends.cpu.packing import PANEL_ROWS, packed_size
from relume.backends.cpu.processor import AVX512_WITH_VNNI, Processor, Tuning
from relume.backends.cpu.recording import Recording

CLEAR_WIN = 0.97  # of the time of the settings so far
FEWEST_ROUNDS, MOST_ROUNDS = 3, 15


def tune(processor: Processor, runs: Sequence[PanelRun]) -> Tuning:
    """`runs` are all of one type. It takes about 0.7 s, and leaves the default where a CPU is too slow to tell."""
    tuning, threads = processor.tuning, processor.threads
    two_ways_to_load = processor.instruction_set in AVX512_WITH_VNNI and not runs[0].type.is_float
    for tokens, sample_bytes, seconds, rivals in (
        # Decoding must read from memory, so its sample outgrows the last cache, which grows with the cores.
        (1, (96 + 8 * threads) << 20, 0.4, _ways_to_stream),
        (16, threads << 21, 0.1, _ways_to_batch),
        (256, threads << 19, 0.2, partial(_ways_to_tile, two_ways_to_load=two_ways_to_load)),
    ):
        candidates = list(dict.fromkeys([tuning, *rivals(tuning)]))
        trials = [_trial(processor, _sample(runs, sample_bytes), tokens, each) for each in candidates]
        tuning = candidates[fastest(trials, seconds)]
    return tuning


def _ways_to_stream(tuning: Tuning) -> Iterable[Tuning]:
    for streams, near_bytes, far_bytes, far_attempts in (
        (1, 0, 6144, 3),
        (1, 0, 6144, 1),
        (1, 2560, 0, 0),
        (2, 0, 4096, 1),
        (2, 1024, 0, 0),
        (3, 800, 0, 0),
        (4, 0, 0, 0),
    ):
        yield tuning._replace(streams=streams, near_bytes=near_bytes, far_bytes=far_bytes, far_attempts=far_attempts)


def _ways_to_batch(tuning: Tuning) -> Iterable[Tuning]:
    return (tuning._replace(streamed_tiles=tiles) for tiles in (1, 2, 4))


def _ways_to_tile(tuning: Tuning, two_ways_to_load: bool) -> Iterable[Tuning]:
    yield from (tuning._replace(span_tokens=tokens) for tokens in (64, 128, 256))
    if two_ways_to_load:
        yield tuning._replace(share_loads=1 - tuning.share_loads)
    yield tuning._replace(tile_tokens=4)


def fastest(trials: Sequence[Callable[[], None]], seconds: float, clock: Callable[[], float] = perf_counter) -> int:
    """The index of the trial that clearly beats the first, or 0. They take turns, so a busy moment hits all alike."""
    deadline = clock() + seconds
    trials[0]()  # maps the pages, and wakes the threads
    times: list[float] = []
    while len(times) < MOST_ROUNDS * len(trials) and (started := clock()) < deadline:
        trials[len(times) % len(trials)]()
        times.append(clock() - started)
    rounds = [times[start : start + len(trials)] for start in range(0, len(times) - len(trials) + 1, len(trials))]
    if len(rounds) < FEWEST_ROUNDS:
        return 0
    ratios = [median(each[index] / each[0] for each in rounds) for index in range(len(trials))]
    return ratios.index(min(ratios)) if min(ratios) < CLEAR_WIN else 0


def _sample(runs: Sequence[PanelRun], size: int) -> list[PanelRun]:
    """The first whole panels that make up this many bytes."""
    sample = []
    for run in runs:
        panels = -(-size // packed_size(run.type, PANEL_ROWS, run.columns))
        sample.append(part := replace(run, rows=min(run.rows, panels * PANEL_ROWS)))
        if (size := size - (part.end - part.address)) <= 0:
            break
    return sample


def _trial(processor: Processor, runs: Sequence[PanelRun], tokens: int, tuning: Tuning) -> Callable[[], None]:
    recording, count = Recording(Processor(processor.instruction_set, processor.threads)), RowCount(tokens)
    x = recording.rows(count, max(run.columns for run in runs))
    out = recording.rows(count, max(run.rows for run in runs))
    x.array(np.float32).fill(1)
    recording.keep(x, out)
    for run in runs:
        recording.call(f"linear {run.type.name}", out, x, *run.words, 0, *tuning)
    return recording.replay
