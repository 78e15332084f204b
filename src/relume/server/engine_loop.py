"""The thread that steps the engine, and how the event loop hears from it."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import TypeVar

from relume.engine.engine import Engine
from relume.engine.request import Request
from relume.engine.submission import Submission
from relume.server.errors import ApiError
from relume.server.metrics import Metrics
from relume.types.generation_config import GenerationConfig
from relume.types.statuses import GenerationStatus

logger = logging.getLogger("relume")

_Result = TypeVar("_Result")
_SECONDS_BETWEEN_PROBES = 5


class Exchange:
    """An HTTP request that is under way, with its requests in the engine: one for each prompt."""

    def __init__(self) -> None:
        self.arrived = perf_counter()
        self.requests: list[Request] = []
        self.preparing = True  # a worker thread may still add requests
        self.streaming = False
        self.changed = asyncio.Event()
        self.failure: ApiError | None = None

    @property
    def done(self) -> bool:
        return not self.preparing and all(request.done for request in self.requests)

    def cancel(self, failure: ApiError) -> None:
        """The engine's next step frees the blocks."""
        self.failure = self.failure or failure
        for request in self.requests:
            request.cancel()
        self.changed.set()


class EngineLoop:
    """Methods belong to the event loop's thread unless they say otherwise."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self._engine, self._max_queue = engine, max_queue
        self._exchanges: dict[Exchange, None] = {}  # in order of arrival. A client that only has to read holds none
        self._event_loop: asyncio.AbstractEventLoop
        self._work, self._closed = threading.Event(), False
        self._probe: Request | None = None
        self._broken = False
        self.metrics = Metrics(engine, self._unfinished)
        self._thread = threading.Thread(target=self._run, name="relume-engine", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._thread.is_alive() and not self._broken

    def admit(self) -> Exchange:
        """`prepare` must follow."""
        if len(self._exchanges) >= self._max_queue:
            message = f"{self._max_queue} requests are under way, which is the server's limit; try again shortly"
            raise ApiError(message, 429, code="queue_full")
        self._event_loop = asyncio.get_running_loop()
        self._exchanges[exchange := Exchange()] = None
        return exchange

    async def prepare(self, exchange: Exchange, work: Callable[[], _Result]) -> _Result:
        """Run `work`, which may call `submit`, in a worker thread. The exchange lasts as long, come what may."""

        def prepared(future: asyncio.Future[_Result]) -> None:
            future.exception()  # nobody else may be left to take it
            exchange.preparing = False
            self._announce()

        future = self._event_loop.run_in_executor(None, work)
        future.add_done_callback(prepared)
        return await asyncio.shield(future)

    def submit(self, exchange: Exchange, submission: Submission) -> None:
        """For any thread."""
        exchange.requests.append(request := self._engine.submit(replace(submission, caller=exchange)))
        if exchange.failure:
            request.cancel()
        self._work.set()

    def cancel_all(self, failure: ApiError) -> None:
        for exchange in self._exchanges:
            exchange.cancel(failure)

    def close(self) -> None:
        """Wait for the running step, and end the thread."""
        self._closed = True
        self._work.set()
        self._thread.join()

    def _unfinished(self) -> list[Request]:
        return [request for exchange in self._exchanges for request in exchange.requests if not request.done]

    def _announce(self) -> None:
        for exchange in list(self._exchanges):
            if exchange.done:
                del self._exchanges[exchange]
                for request in exchange.requests:
                    self.metrics.count_request(request, exchange.arrived)
                exchange.changed.set()
            elif exchange.streaming and any(request.can_read() for request in exchange.requests):
                exchange.changed.set()

    def _run(self) -> None:
        while not self._closed:
            if not self._work.wait(_SECONDS_BETWEEN_PROBES if self._broken else None):
                self._start_probe()
            self._work.clear()
            while self._engine.has_unfinished() and not self._closed:
                self._step()
                with suppress(RuntimeError):  # the loop is closed: the server is ending
                    self._event_loop.call_soon_threadsafe(self._announce)

    def _step(self) -> None:
        try:
            self._engine.step()
        except Exception as error:
            logger.exception("A step of the engine failed with %r", error)
            if guilty := self._engine.isolate():
                self._fail(guilty)
        else:
            if self._probe and self._probe.status == GenerationStatus.FINISHED:
                self._broken = False
            if self._broken:
                self._start_probe()

    def _fail(self, guilty: Request) -> None:
        for exchange in list(self._exchanges):
            if guilty in exchange.requests:
                exchange.failure = ApiError("the model failed to run; the server's log has the cause", 500)
                for request in exchange.requests:
                    request.cancel()
        guilty.cancel()
        self._engine.settle()
        if guilty is self._probe:
            self._broken = True
        else:
            self._start_probe()

    def _start_probe(self) -> None:
        """If even one token fails, the fault is the device's and not a request's."""
        if not self._probe or self._probe.done:
            self._probe = self._engine.submit(Submission([0], GenerationConfig(max_new_tokens=1), text=False))
