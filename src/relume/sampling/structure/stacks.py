"""llguidance recurses as deeply as a grammar is nested or long, and cannot be interrupted. So it gets a thread."""

import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")
_STARTING = threading.Lock()  # the size is a setting of the whole process


def on_stack(size: int, work: Callable[[], _Result], seconds: float | None = None) -> _Result:
    """Run `work` in a thread with a stack of `size` bytes, of which only what it uses takes memory.

    Once the work has had `seconds` of CPU time, raises TimeoutError and leaves the thread to end by itself.
    """
    results: list[_Result] = []
    errors: list[BaseException] = []
    stopwatches: list[Callable[[], float]] = []  # empty until the thread runs

    def run() -> None:
        try:
            stopwatches.append(_start_stopwatch())
            results.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="relume-grammar", daemon=True)
    with _STARTING:
        previous = threading.stack_size(size)
        try:
            thread.start()
        finally:
            threading.stack_size(previous)
    thread.join(seconds)
    while seconds and thread.is_alive():
        if stopwatches and stopwatches[0]() >= seconds:
            raise TimeoutError
        thread.join(seconds / 10)
    if errors:
        raise errors[0]
    return results[0]


def _start_stopwatch() -> Callable[[], float]:
    """Of the calling thread's CPU time, for another thread to read."""
    if not hasattr(time, "pthread_getcpuclockid"):  # on macOS, the whole process's is the nearest
        started = time.process_time()
        return lambda: time.process_time() - started
    clock = time.pthread_getcpuclockid(threading.get_ident())

    def read() -> float:
        try:
            return time.clock_gettime(clock)
        except OSError:  # the thread has just ended
            return 0.0

    return read


def _after_fork() -> None:
    global _STARTING
    _STARTING = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
