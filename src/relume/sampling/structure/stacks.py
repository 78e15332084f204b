"""llguidance recurses as deeply as a grammar is nested or long, and the caller's stack may be small."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")
_STARTING = threading.Lock()  # the size is a setting of the whole process


def on_stack(size: int, work: Callable[[], _Result]) -> _Result:
    """Run `work` in a thread with a stack of `size` bytes, of which only what it uses takes memory."""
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
    thread.join()
    if errors:
        raise errors[0]
    return results[0]


def _after_fork() -> None:
    global _STARTING
    _STARTING = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
