"""A few threads that take work in order of arrival."""

import threading
from collections import deque
from collections.abc import Callable

from relume.engine.guards import fork_watchers


class Workers:
    """Unlike a `ThreadPoolExecutor`, it has no thread while idle, and works in a forked child."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._most = name, most
        self.after_fork()
        fork_watchers.add(self)

    def after_fork(self) -> None:
        self._queue: deque[Callable[[], None]] = deque()
        self._lock, self._running = threading.Lock(), 0

    def start(self, work: Callable[[], None]) -> None:
        """`work` must not raise."""
        with self._lock:
            if self._running < self._most:
                threading.Thread(target=self._run, name=self._name, daemon=False).start()
                self._running += 1
            self._queue.append(work)

    def _run(self) -> None:
        while work := self._next():
            work()

    def _next(self) -> Callable[[], None] | None:
        with self._lock:
            if self._queue:
                return self._queue.popleft()
            self._running -= 1
            return None
