"""The thread that copies blocks to the disk.

It holds no block, so it costs the engine no memory and never makes it wait. The engine takes a block out of the index
before it writes to it. So a copy is good if, once it is made, the block still has the index entry that it had before.
"""

import logging
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

import numpy as np

from relume.engine.cache.disk.ending import WRITER_THREAD
from relume.engine.cache.disk.pieces import Piece
from relume.loading.store.prompt_files import CHECKSUM_BYTES, SLICE_BYTES, PromptFiles
from relume.loading.store.prompt_folder import PromptFolder

logger = logging.getLogger("relume")

_MOST_WAITING = 1 << 15  # pieces. Only a disk that hangs leaves so many
_PAUSE_SECONDS = 30.0  # after a failure
_NANOSECONDS_A_PLACE = 1000


class _Task(NamedTuple):
    piece: Piece
    last_used: int
    block: int | None  # None if memory no longer has it
    entry: object  # the block's, in the index


class _BlockReusedError(Exception):
    pass


class Writer:
    """Its thread runs only while there is work. It is no daemon, so Python lets it finish before the process ends."""

    def __init__(self, folder: PromptFolder, files: PromptFiles, label: str, limit: int) -> None:
        self._folder, self._files, self._label, self._limit = folder, files, label, limit
        self._has_folder = self._has_warned = False
        self._paused_until = 0.0
        self.after_fork()

    def after_fork(self) -> None:
        self._tasks: deque[_Task] = deque()
        self._lock, self._is_running = threading.Lock(), False
        self._thread: threading.Thread | None = None

    def add(self, pieces: list[Piece], last_used: int) -> None:
        """Write those that the disk lacks, and mark the others as used. For the engine's thread, between steps."""
        for piece in pieces[: _MOST_WAITING - len(self._tasks)]:
            block = piece.in_memory()
            entry = None if block is None else piece.group.pool.index.entry(block)
            # A tail is of no use without its head, so it counts as a little older.
            self._tasks.append(_Task(piece, last_used - piece.place * _NANOSECONDS_A_PLACE, block, entry))
        with self._lock:
            if self._tasks and not self._is_running:
                thread = threading.Thread(target=self._run, name=WRITER_THREAD, daemon=False)
                with suppress(RuntimeError):  # Python is ending, or has no thread to spare
                    thread.start()
                    self._thread, self._is_running = thread, True

    def finish(self) -> None:
        """Wait for all that was added."""
        # The garbage collector may close an engine from any thread.
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        while task := self._next_task():
            try:
                self._store(task)
            except _BlockReusedError:
                pass  # the next request that has this piece brings it again
            except (OSError, MemoryError) as error:
                self._pause(getattr(error, "strerror", None) or str(error) or "out of memory")

    def _next_task(self) -> _Task | None:
        with self._lock:
            self._is_running = bool(self._tasks)
            return self._tasks.popleft() if self._is_running else None

    def _store(self, task: _Task) -> None:
        name, size = task.piece.name, task.piece.size
        if (last_used := self._files.last_used(name, size)) is not None:
            if last_used < task.last_used:
                self._files.mark_used(name, task.last_used)
        elif _is_unchanged(task) and monotonic() >= self._paused_until:
            try:
                self._write(name, task)
            except FileNotFoundError:  # the cache was pruned meanwhile
                self._has_folder = False
                self._write(name, task)

    def _write(self, name: str, task: _Task) -> None:
        if not self._has_folder:
            self._folder.create()
            self._files.create(self._label)
            self._has_folder = True
        self._folder.reserve(task.piece.size + CHECKSUM_BYTES, self._limit, task.last_used)
        self._files.write(name, _checked_copies(task), task.last_used)

    def _pause(self, reason: str) -> None:
        self._has_folder, self._paused_until = False, monotonic() + _PAUSE_SECONDS
        if not self._has_warned:
            self._has_warned = True
            logger.warning("The prompt cache in %s cannot be written: %s.", self._folder.path, reason)


def _is_unchanged(task: _Task) -> bool:
    return task.block is not None and task.piece.group.pool.index.entry(task.block) is task.entry


def _checked_copies(task: _Task) -> Iterator[memoryview]:
    """No byte of a block's next user gets out, not even into an unfinished file."""
    assert task.block is not None
    content = task.piece.group.pool.storage.content(task.block)
    buffer = np.empty(min(len(content), SLICE_BYTES), np.uint8)
    for start in range(0, len(content), SLICE_BYTES):
        copy = buffer[: len(content) - start]
        copy[:] = content[start : start + SLICE_BYTES]
        if not _is_unchanged(task):
            raise _BlockReusedError
        yield copy.data
