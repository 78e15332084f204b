"""Tries a grammar in a process of its own before this one compiles it.

llguidance cannot be interrupted, and it ends its process when it runs out of stack or memory. No check of a grammar's
text foresees every way to that, but a grammar that has compiled once will compile again.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

import llguidance

from relume.sampling.structure import limits
from relume.sampling.structure.source import Source, translate
from relume.sampling.structure.stacks import on_stack
from relume.sampling.structure.trial_process import READY
from relume.types.abandonment import stop_if_abandoned
from relume.types.errors import BusyError

logger = logging.getLogger("relume")

_Result = TypeVar("_Result")
_PROGRAM = "import sys; sys.path += sys.argv[1:]; from relume.sampling.structure.trial_process import main; main()"


class _OutOfTimeError(ValueError):
    pass


def compile_after_trial(kind: str, text: str, build: Callable[[Source], _Result]) -> _Result:
    """Raises ValueError with the reason for a refusal. Quick grammars never wait for a slow one."""
    if len(text) > limits.CHARACTERS:
        raise ValueError(f"it has {len(text):,} characters, but the limit is {limits.CHARACTERS:,}")

    def attempt(seconds: float) -> _Result:
        stop_if_abandoned()  # it may have waited long for its lane
        source = _trial(kind, text, seconds)
        return on_stack(2 * limits.STACK_BYTES, lambda: build(source or translate(kind, text)))

    quick_lanes, slow_lane = _lanes(os.getpid())
    try:
        with quick_lanes:
            return attempt(limits.QUICK_SECONDS)
    except _OutOfTimeError:
        if not slow_lane.acquire(timeout=limits.WAIT_SECONDS):
            raise BusyError(f"the {kind} is slow to compile, and other slow ones came first; try again") from None
    try:
        return attempt(limits.COMPILE_SECONDS)
    finally:
        slow_lane.release()


@cache
def _lanes(process: int) -> tuple[threading.Semaphore, threading.Semaphore]:
    """A forked child gets its own, since the threads that held its parent's are gone."""
    return threading.Semaphore(2), threading.Semaphore(1)


def _trial(kind: str, text: str, seconds: float) -> Source | None:
    """None if no Python can be started."""
    output, status = _run(json.dumps([kind, text, seconds]).encode())
    if not output.startswith(READY):
        logger.warning("%r did not start, so this %s is compiled without limits on its cost", sys.executable, kind)
        return None
    if status == -signal.SIGPROF:
        raise _OutOfTimeError(f"compiling it takes more than {seconds:g} seconds; make it smaller")
    if status or output == READY:
        raise ValueError(
            f"compiling it takes more than {limits.COMPILE_BYTES >> 20} MiB of memory or "
            f"{limits.STACK_BYTES >> 20} MiB of stack; make it smaller, or its chains of rules shorter"
        )
    outcome = json.loads(output.removeprefix(READY))
    if "error" in outcome:
        raise ValueError(outcome["error"])
    return Source(*outcome["source"])


def _run(request: bytes) -> tuple[bytes, int]:
    if not sys.executable or getattr(sys, "frozen", False):  # that would start the application itself again
        return b"", 1
    folders = [str(Path(__file__).parents[3]), str(Path(llguidance.__file__).parents[1])]  # where the two packages are
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM, *folders]
    try:
        # In its own session, Ctrl-C at a terminal does not pass for the grammar's fault.
        done = subprocess.run(command, input=request, capture_output=True, start_new_session=True, check=False)
    except OSError:
        return b"", 1
    return done.stdout, done.returncode
