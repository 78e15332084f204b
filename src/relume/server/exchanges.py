"""The HTTP requests under way, for all models: letting them in, and telling them what the engines have done."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import TypeVar

from relume.engine.request import Request
from relume.server import limits
from relume.server.budget import Account, MemoryBudget
from relume.server.errors import ApiError, queue_full
from relume.server.exchange import Exchange
from relume.server.metrics import Metrics
from relume.server.preparation import Turns, in_thread
from relume.server.unknown_fields import IgnoredLog
from relume.types.abandonment import run_unless_abandoned

_Result = TypeVar("_Result")


class Exchanges:
    """Methods belong to the event loop's thread, but for those of a `StepListener`."""

    def __init__(self, max_queue: int, budget: MemoryBudget) -> None:
        self._max_queue, self._budget = max_queue, budget
        self.turns, self._ignored_log = Turns(), IgnoredLog()
        self._exchanges: dict[Exchange, None] = {}  # in order of arrival. A client that only has to read holds none
        self._event_loop: asyncio.AbstractEventLoop
        self.metrics = Metrics(self._unfinished, budget)

    def admit(self) -> Exchange:
        """`release` must follow."""
        if len(self._exchanges) >= self._max_queue:
            raise queue_full(self._max_queue)
        self._event_loop = asyncio.get_running_loop()
        self._exchanges[exchange := Exchange(Account(self._budget))] = None
        return exchange

    async def prepare(self, exchange: Exchange, work: Callable[[], _Result]) -> _Result:
        """Run `work`, which may submit requests, in a worker thread. The exchange lasts as long, come what may."""

        def prepared(future: object) -> None:
            exchange.preparing, exchange.submitted = False, True
            self.turns.leave(exchange)
            self._ignored_log.note(exchange.ignored)
            self._announce()

        exchange.preparing, exchange.deadline = True, perf_counter() + limits.PREPARATION_SECONDS
        future = in_thread(lambda: run_unless_abandoned(work, lambda: exchange.failure is not None))
        future.add_done_callback(prepared)
        while not future.done():
            if (left := exchange.deadline - perf_counter()) <= 0:
                seconds = limits.PREPARATION_SECONDS
                message = f"the request was not ready for the model in {seconds} s; send less, or later"
                raise ApiError(message, 503, code="preparation_timeout")
            await asyncio.wait([future], timeout=min(left, limits.PREPARATION_SECONDS))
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

    def cancel_all(self, failure: ApiError) -> None:
        for exchange in self._exchanges:
            exchange.cancel(failure)

    def stepped(self) -> None:
        with suppress(RuntimeError):  # the loop is closed: the server is ending
            self._event_loop.call_soon_threadsafe(self._announce)

    def failed(self, request: Request) -> None:
        for exchange in list(self._exchanges):
            if request in exchange.requests:
                exchange.failure = ApiError("the model failed to run; the server's log has the cause", 500)
                for sibling in exchange.requests:
                    sibling.cancel()

    def _unfinished(self) -> list[Request]:
        return [request for exchange in self._exchanges for request in exchange.requests if not request.done]

    def _announce(self) -> None:
        for exchange in list(self._exchanges):
            if exchange.requests:
                tokens = sum(request.stats.generated_tokens for request in exchange.requests)
                exchange.account.record("answer", tokens * exchange.token_bytes)
            if exchange.failure:  # an engine's thread may have set it
                exchange.failed.set()
            if exchange.done:
                self._retire(exchange)
            elif exchange.streaming and any(request.can_read() for request in exchange.requests):
                exchange.changed.set()
        if self._budget.overdrawn:
            self._end_largest_answer()

    def _retire(self, exchange: Exchange) -> None:
        del self._exchanges[exchange]
        exchange.leases.close()
        server_failed = exchange.failure is not None and exchange.failure.status == 500
        for request in exchange.requests:
            self.metrics.count_request(request, exchange.arrived, server_failed)
        if not exchange.responding:
            exchange.account.close()
        exchange.changed.set()

    def _end_largest_answer(self) -> None:
        growing = [exchange for exchange in self._exchanges if exchange.requests and exchange.account.large]
        if growing:  # one that has been ended stays the largest until it is gone, so no other is ended for it
            message = "the answers under way outgrew the server's --queue-memory; ask for fewer tokens, or later"
            max(growing, key=lambda exchange: exchange.account.held).cancel(ApiError(message, 429, code="queue_full"))
