"""Keeps Ctrl-C, other threads and forks from landing in the middle of a step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Protocol
from weakref import WeakSet


@contextmanager
def interrupts_held() -> Iterator[None]:
    """Deliver a SIGINT at the end of the block, to the handler that it was meant for."""
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(handler):
        yield
        return
    frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])


class TurnLock:
    """A lock that a waiting thread gets next. With a plain one, a loop of steps takes it straight back."""

    def __init__(self) -> None:
        self._next_in_line, self._lock = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._next_in_line:
            self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def locked(self) -> bool:
        return self._lock.locked()


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Called in the child, which has only the thread that forked: what the others held, they hold for ever."""


fork_watchers: WeakSet[ForkAware] = WeakSet()


def _tell_fork_watchers() -> None:
    for watcher in list(fork_watchers):
        watcher.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tell_fork_watchers)
