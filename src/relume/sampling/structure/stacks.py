"""llguidance recurses as deeply as a grammar is nested or long, and cannot be interrupted. So it gets a thread."""

import os
import threading
from collections.abc import Callable
from time import process_time
from typing import TypeVar

_Result = TypeVar("_Result")
_STARTING = threading.Lock()  # the size is a setting of the whole process


def on_stack(size: int, work: Callable[[], _Result], seconds: float | None = None) -> _Result:
    """Run `work` in a thread with a stack of `size` bytes, of which only what it uses takes memory.

    After `seconds`, raises TimeoutError and leaves the thread to end by itself.
    """
    results: list[_Result] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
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
    started = process_time()
    thread.join(seconds)
    while seconds and thread.is_alive():
        if process_time() - started >= seconds:  # or else the machine is busy, and the work has hardly run
            raise TimeoutError
        thread.join(seconds / 10)
    if errors:
        raise errors[0]
    return results[0]


def _after_fork() -> None:
    global _STARTING
    _STARTING = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
