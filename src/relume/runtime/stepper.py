"""The thread that steps an engine for the tasks that await it.

Unlike the server's, it steps only while a task waits, so a stream that nobody reads costs nothing. It ends with the
last call, so it keeps no pipeline alive.
"""

import atexit
import logging
import threading
from collections import defaultdict
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING
from weakref import WeakSet

from relume.engine.engine import Engine
from relume.engine.guards import fork_watchers
from relume.engine.suspects import MOST_FAILED_TRIALS
from relume.types.errors import RelumeError
from relume.types.statuses import GenerationStatus

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

    from relume.runtime.async_call import AsyncCall

logger = logging.getLogger("relume")

_SECONDS_BETWEEN_LOOKS = 0.1  # an event loop tells nobody that it has closed, or runs again


class Stepper:
    """Its methods are for any thread, and none but `halt` waits for a step."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._calls: dict[AsyncCall, None] = {}
        self._thread: threading.Thread | None = None
        self._failures_in_a_row = 0
        self.after_fork()
        fork_watchers.add(self)
        _steppers.add(self)

    def follow(self, call: "AsyncCall") -> None:
        with self._lock:
            # Python waits for no other thread's call now. One that has requests already is only here to end them.
            if _exiting.is_set() and threading.current_thread() is not threading.main_thread() and not call.requests:
                raise RelumeError("Python is exiting, so only the main thread can start a call")
            if not self._thread:
                thread = threading.Thread(target=self._run, name="relume-stepper", daemon=True)
                thread.start()
                self._thread = thread
            self._calls[call] = None

    def wake(self) -> None:
        """After a call has changed. It takes no lock, so a finaliser may call it."""
        self._wakes.put(None)

    def halt(self) -> None:
        """Wait for the running step, and take no more. Calls stall, since an error would be printed as Python ends."""
        with self._lock:
            thread = self._thread
            self._calls.clear()
        if thread:
            self.wake()
            thread.join()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._thread = None
        for call in self._calls:
            call.cancel()
        self._calls.clear()

    def _run(self) -> None:
        while calls := self._open_calls():
            try:
                self._take_turn(calls)
            except BaseException as error:  # or else their tasks would wait for ever
                for call in calls:
                    if not call.is_over():
                        call.fail(error)

    def _open_calls(self) -> "list[AsyncCall]":
        while not self._wakes.empty():
            self._wakes.get()
        with self._lock:
            if not self._calls:
                self._thread = None
            return list(self._calls)

    def _take_turn(self, calls: "list[AsyncCall]") -> None:
        for call in calls:
            if call.is_abandoned():
                call.cancel()
        if any(call.needs_settling() for call in calls):
            self._engine.settle()
        self._rouse(calls)
        if any(call.needs_a_step() for call in calls):
            self._step(calls)
        elif self._calls:
            with suppress(Empty):
                self._wakes.get(timeout=_SECONDS_BETWEEN_LOOKS)

    def _rouse(self, calls: "list[AsyncCall]") -> None:
        """Resume the tasks that have news, with one message to each loop, and forget the calls that are over."""
        over = [call for call in calls if call.is_over()]  # first, or one that ends meanwhile would never be told
        waiters: defaultdict[AbstractEventLoop, list[Future[None]]] = defaultdict(list)
        for call in calls:
            if waiter := call.take_waiter_with_news():
                waiters[waiter.get_loop()].append(waiter)
        for loop, its_waiters in waiters.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_resolve, its_waiters)
        with self._lock:
            for call in over:
                self._calls.pop(call, None)

    def _step(self, calls: "list[AsyncCall]") -> None:
        try:
            self._engine.step()
            self._failures_in_a_row = 0
        except Exception as error:
            if not self._engine.is_closed:  # closing ends the requests, which is no error of theirs
                self._blame(error, calls)

    def _blame(self, error: Exception, calls: "list[AsyncCall]") -> None:
        """Only the call whose request makes steps fail gets the error."""
        if not (guilty := self._engine.isolate()):
            self._failures_in_a_row += 1
            if self._failures_in_a_row > MOST_FAILED_TRIALS:  # the fault is no request's
                self._failures_in_a_row = 0
                raise error
            logger.warning("A step failed with %r; its requests are tried again one by one", error)
            return
        self._failures_in_a_row = 0
        guilty.end(GenerationStatus.IGNORED, reason=f"a step failed with {error!r}")  # it may be a thread's
        for call in calls:
            if guilty in call.requests:
                call.fail(error)


def _resolve(waiters: "list[Future[None]]") -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)


_steppers: WeakSet[Stepper] = WeakSet()
_exiting = threading.Event()


@atexit.register
def _halt_all() -> None:
    """A thread that comes back from the kernels while Python ends would abort the process."""
    _exiting.set()
    for stepper in list(_steppers):
        stepper.halt()
