"""How many threads to run, and with which instructions."""

import os

from relume.backends.cores import default_threads
from relume.backends.cpu import _native
from relume.types.errors import ConfigError

MAX_THREADS = 1024


def choose_instruction_set() -> str:
    """The fastest that this CPU runs, unless RELUME_ISA names another."""
    runnable = _native.instruction_sets()
    wanted = os.environ.get("RELUME_ISA", "").strip().lower() or runnable[0]
    if wanted not in runnable:
        raise ConfigError(f"RELUME_ISA is {wanted!r}, but this CPU runs only {', '.join(runnable)}")
    return wanted


def choose_threads(requested: int | None) -> int:
    if requested is None:
        return default_threads()
    if not 1 <= requested <= MAX_THREADS:
        raise ConfigError(f"threads must be from 1 to {MAX_THREADS}, not {requested}")
    return requested
