"""Answers rows on the replicas of a Ray cluster, and hands them back in their order."""

import logging
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import ray.data

from relume.cli.batch.reading import InputRow
from relume.cli.batch.records import RowResult
from relume.cli.batch.running import Answerer
from relume.runtime.core import Core
from relume.server.cluster.launch import Replicas, asking_ray

_WAVE_ROWS = 2**15  # read ahead and given to Ray at once; the replicas start afresh for each wave
_TURNS = 4  # how many times a task fills a replica's batch: its last rows run with little company


class _Worker:
    """Rows and answers travel pickled, since Arrow has no column for "a text or a list of messages"."""

    def __init__(self, replicas: Replicas, make_answerer: Callable[[Core], Answerer], concurrency: int) -> None:
        self._answerer, self._concurrency = make_answerer(replicas.load()), concurrency

    def __call__(self, task: dict[str, Any]) -> dict[str, Any]:
        answers = self._answerer.answers(pickle.loads(task["rows"]), self._concurrency)
        return {"answers": pickle.dumps([answer for _, answer in answers])}


def answer_on_replicas(
    replicas: Replicas, make_answerer: Callable[[Core], Answerer], rows: Iterable[InputRow], concurrency: int
) -> Iterator[tuple[InputRow, RowResult]]:
    """Ray Data restarts a replica that dies, and runs its tasks again."""
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    remaining = (replace(row, cells={}) for row in rows)  # the replicas need only the prompt
    while wave := list(islice(remaining, _WAVE_ROWS)):
        size = min(concurrency * _TURNS, -(-len(wave) // replicas.count))
        shares = [wave[start : start + size] for start in range(0, len(wave), size)]
        with asking_ray("run the replicas"):
            tasks = ray.data.from_items(
                [{"rows": pickle.dumps(share)} for share in shares], override_num_blocks=len(shares)
            )
            results = tasks.map(
                _Worker,
                fn_constructor_args=(replicas, make_answerer, concurrency),
                compute=ray.data.ActorPoolStrategy(size=replicas.count),
                **replicas.resources,
            )
            for share, result in zip(shares, results.iter_rows(), strict=True):
                yield from zip(share, pickle.loads(result["answers"]), strict=True)
