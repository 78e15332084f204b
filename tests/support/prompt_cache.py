"""Engines with a prompt cache, and the bits of every row of logits that they compute."""

from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from relume.engine.jobs.job import Job
from relume.runtime.core import Core
from relume.runtime.properties import read_properties
from tests.support.fake_engine import generate


class Outcome(NamedTuple):
    cached: int
    logits: list[bytes]
    tokens: list[int]


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(8, 380, length).tolist()


def start(model, cache_dir, **properties):
    """An engine as a new process would have it."""
    properties = {"cache_dir": cache_dir, "prompt_cache": True, "threads": 1, **properties}
    return Core.load(model, read_properties((), (), properties)).engine


def watching_logits(rows):
    def read(job, sequence, row, cache, plain=Job.read):
        rows.append(row.tobytes())
        plain(job, sequence, row, cache)

    return patch.object(Job, "read", read)


def ask(engine, prompt, **fields):
    with watching_logits(rows := []):
        request = generate(engine, prompt, **{"max_new_tokens": 4, **fields})
    assert rows
    return Outcome(request.stats.cached_tokens, rows, list(request.results()[0].generated_ids))


def ask_once(model, cache_dir, prompt, fields=None, **properties):
    engine = start(model, cache_dir, **properties)
    try:
        return ask(engine, prompt, **fields or {})
    finally:
        engine.close()


def block_files(cache_dir):
    """The most recently used first, and so a prompt's in the order of its tokens."""
    files = cache_dir.glob("relume-prompts-*/*/" + "[0-9a-f]" * 40)
    return sorted(files, key=lambda file: -file.lstat().st_mtime_ns)
