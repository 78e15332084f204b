"""The thread that steps the engine, and how the event loop hears from it."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from relume.engine.engine import Engine
from relume.engine.request import Request
from relume.engine.submission import Submission
from relume.server import limits
from relume.server.budget import Account, MemoryBudget
from relume.server.errors import ApiError, queue_full
from relume.server.exchange import Exchange
from relume.server.metrics import Metrics
from relume.server.preparation import Turns, in_thread
from relume.server.unknown_fields import IgnoredLog
from relume.types.generation_config import GenerationConfig
from relume.types.statuses import GenerationStatus

logger = logging.getLogger("relume")

_Result = TypeVar("_Result")
_SECONDS_BETWEEN_PROBES = 5


class EngineLoop:
    """Methods belong to the event loop's thread unless they say otherwise."""

    def __init__(self, engine: Engine, max_queue: int, budget: MemoryBudget) -> None:
        self._engine, self._max_queue, self._budget = engine, max_queue, budget
        self.turns, self._ignored_log = Turns(), IgnoredLog()
        self._exchanges: dict[Exchange, None] = {}  # in order of arrival. A client that only has to read holds none
        self._event_loop: asyncio.AbstractEventLoop
        self._work, self._closed = threading.Event(), False
        self._probe: Request | None = None
        self._broken = False
        self.metrics = Metrics(engine, self._unfinished, budget)
        self._thread = threading.Thread(target=self._run, name="relume-engine", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._thread.is_alive() and not self._broken

    def admit(self) -> Exchange:
        """`release` must follow."""
        if len(self._exchanges) >= self._max_queue:
            raise queue_full(self._max_queue)
        self._event_loop = asyncio.get_running_loop()
        self._exchanges[exchange := Exchange(Account(self._budget))] = None
        return exchange

    async def prepare(self, exchange: Exchange, work: Callable[[], _Result]) -> _Result:
        """Run `work`, which may call `submit`, in a worker thread. The exchange lasts as long, come what may."""

        def prepared(future: object) -> None:
            exchange.preparing, exchange.submitted = False, True
            self.turns.leave(exchange)
            self._ignored_log.note(exchange.ignored)
            self._announce()

        future = in_thread(work)
        exchange.preparing = True
        future.add_done_callback(prepared)
        await asyncio.wait([future], timeout=limits.PREPARATION_SECONDS)
        if not future.done():
            message = f"the request was not ready for the model in {limits.PREPARATION_SECONDS} s; send less, or later"
            raise ApiError(message, 503, code="preparation_timeout")
        if isinstance(result := future.result(), ApiError):
            raise result
        return result

    def release(self, exchange: Exchange) -> None:
        """Its response has ended. Its memory counts until its worker thread and the engine have let go too."""
        exchange.responding, exchange.submitted = False, not exchange.preparing
        exchange.cancel(ApiError("the request has ended"))
        self.turns.wake(exchange)
        if exchange in self._exchanges:
            self._announce()
        else:
            exchange.account.close()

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
            if exchange.requests:
                tokens = sum(request.stats.generated_tokens for request in exchange.requests)
                exchange.account.record("answer", tokens * exchange.token_bytes)
            if exchange.failure:  # the engine's thread may have set it
                exchange.failed.set()
            if exchange.done:
                self._retire(exchange)
            elif exchange.streaming and any(request.can_read() for request in exchange.requests):
                exchange.changed.set()
        if self._budget.overdrawn:
            self._end_largest_answer()

    def _retire(self, exchange: Exchange) -> None:
        del self._exchanges[exchange]
        for request in exchange.requests:
            self.metrics.count_request(request, exchange.arrived)
        if not exchange.responding:
            exchange.account.close()
        exchange.changed.set()

    def _end_largest_answer(self) -> None:
        growing = [exchange for exchange in self._exchanges if exchange.requests and exchange.account.large]
        if growing:  # one that has been ended stays the largest until it is gone, so no other is ended for it
            message = "the answers under way outgrew the server's --queue-memory; ask for fewer tokens, or later"
            max(growing, key=lambda exchange: exchange.account.held).cancel(ApiError(message, 429, code="queue_full"))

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
