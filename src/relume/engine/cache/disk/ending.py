"""Lets a command's prompts reach the disk before its process ends."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

WRITER_THREAD = "relume-prompt-cache"


@contextmanager
def written_before_the_end() -> Iterator[None]:
    """At the end of the block, and on SIGTERM, wait for the writers. A second SIGTERM does not wait."""
    is_ours = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if is_ours:
        signal.signal(signal.SIGTERM, _on_sigterm)
    try:
        yield
        _wait_for_writers()
    finally:
        if is_ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _on_sigterm(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if _writers():  # the interrupted code may hold their lock, so another thread does the waiting
        threading.Thread(target=_end_when_written).start()
    else:
        os.kill(os.getpid(), signal.SIGTERM)


def _end_when_written() -> None:
    _wait_for_writers()
    os.kill(os.getpid(), signal.SIGTERM)


def _wait_for_writers() -> None:
    for thread in _writers():
        thread.join()


def _writers() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread.name == WRITER_THREAD and thread.is_alive()]
