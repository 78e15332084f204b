"""Remembers, beside the model cache's entries, which kernel settings were fastest on this machine."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from relume.backends.cpu import _native
from relume.backends.cpu.operands import main_runs
from relume.backends.cpu.processor import Processor, Tuning
from relume.loading.store.records import encode_record, read_record

# Raise it when the settings or their meaning change. Each version has its own file, so releases can share a folder.
TUNINGS_VERSION = 2
# A smaller model is read from the CPU's caches, and would teach settings that are wrong for the next.
FEWEST_BYTES = 48 << 20


def apply_tuning(processor: Processor, weights: Iterable[object], folder: Path) -> None:
    """Set the remembered settings for this CPU, thread count and main weight type. The first time, find them."""
    runs = main_runs(weights)
    key = f"{_native.cpu_model()}, {processor.instruction_set}, {processor.threads} threads, {runs[0].type.name}"
    path = folder / f"relume-tunings-{TUNINGS_VERSION}.json"
    if remembered := (read_record(path) or {}).get(key):
        processor.tuning, processor.tuned = Tuning(**remembered), True
    elif sum(run.end - run.address for run in runs) >= FEWEST_BYTES and _writable(path):
        from relume.backends.cpu.tuner import tune

        processor.tuning, processor.tuned = tune(processor, runs), True
        # A torn or lost record only costs timing again.
        with suppress(OSError):
            path.write_bytes(encode_record((read_record(path) or {}) | {key: processor.tuning._asdict()}))


def forget_tunings(folder: Path) -> None:
    for path in folder.glob("relume-tunings-[0-9]*.json"):
        path.unlink(missing_ok=True)


def _writable(path: Path) -> bool:
    """Otherwise every start would pay for the timing."""
    return os.access(path if path.exists() else path.parent, os.W_OK)
