"""All that a request needs before the engine, in a thread of its own.

A quick preparation waits for nobody. Slow ones take turns, so that they leave the cores to the engine.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from relume.server import limits
from relume.server.bodies import Body
from relume.server.cards import Task
from relume.server.catalog import Catalog
from relume.server.errors import ApiError, as_api_error
from relume.server.exchange import Exchange
from relume.server.json_size import checked_size
from relume.server.served import Served, ServedModel, ServedRetriever

_Body = TypeVar("_Body", bound=Body)
_Result = TypeVar("_Result")

_QUICK_SECONDS = 0.05


def in_thread(work: Callable[[], _Result]) -> asyncio.Future[_Result | ApiError]:
    """Not in a pool, which slow work could fill and which the process would wait for at its end."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[_Result | ApiError] = loop.create_future()

    def finish(result: _Result | ApiError) -> None:
        if not future.cancelled():
            future.set_result(result)

    def run() -> None:
        try:
            result: _Result | ApiError = work()
        except BaseException as error:  # a panic in a Rust library is no Exception
            result = as_api_error(error)
        with suppress(RuntimeError):  # the loop is closed: the server has ended
            loop.call_soon_threadsafe(finish, result)

    threading.Thread(target=run, name="relume-worker", daemon=True).start()
    return future


async def off_loop(work: Callable[[], _Result]) -> _Result:
    if isinstance(result := await in_thread(work), ApiError):
        raise result
    return result


class Turns:
    """Lets a few slow preparations run at once, the shortest first."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running: set[Exchange] = set()
        self._waiting: dict[Exchange, float] = {}  # with the seconds that each expects to take

    def take(self, exchange: Exchange, seconds: float) -> None:
        """Returns also if the exchange fails."""
        with self._changed:
            if exchange not in self._running:
                self._waiting[exchange] = seconds
                self._hand_out()
                self._changed.wait_for(lambda: exchange in self._running or exchange.failure)

    def leave(self, exchange: Exchange) -> None:
        with self._changed:
            self._waiting.pop(exchange, None)
            self._running.discard(exchange)
            self._hand_out()

    def wake(self, exchange: Exchange) -> None:
        """After it has failed."""
        with self._changed:
            if exchange in self._waiting:
                self._changed.notify_all()

    def _hand_out(self) -> None:
        while self._waiting and len(self._running) < limits.SLOW_PREPARATIONS:
            self._running.add(shortest := min(self._waiting, key=self._waiting.__getitem__))
            del self._waiting[shortest]
            self._changed.notify_all()


class Preparation:
    """An API announces each costly step to this. A thread cannot be stopped from outside, so it stops there."""

    def __init__(self, exchange: Exchange, turns: Turns, catalog: Catalog, data: bytes) -> None:
        self.exchange, self._turns, self._catalog, self._data = exchange, turns, catalog, data

    def read(self, kind: type[_Body]) -> _Body:
        data, self._data = self._data, b""
        self.expect("body", 3 * len(data), 1e-8 * len(data))  # sizing it takes two copies
        size = checked_size(data, kind.most_values)
        self.expect("body", len(data) + size.memory, size.seconds)
        return kind.read(data, self.exchange.ignored)

    def model(self, name: str) -> ServedModel:
        """One that generates."""
        model = self.lease(name, Task.GENERATE)
        assert isinstance(model, ServedModel)
        return model

    def retriever(self, name: str, task: Task) -> ServedRetriever:
        model = self.lease(name, task)
        assert isinstance(model, ServedRetriever)
        return model

    def lease(self, name: str, task: Task | None = None) -> Served:
        """Waiting for it to load costs the request none of its time, and others no turn."""
        name = self._catalog.card(name, task).name
        if not self._catalog.is_ready(name):
            self._turns.leave(self.exchange)
        left, self.exchange.deadline = self.exchange.deadline - time.perf_counter(), math.inf
        model = self._catalog.lease(name, self.exchange)
        self.exchange.deadline = time.perf_counter() + left
        return model

    def expect(self, purpose: str, size: int, seconds: float = 0.0) -> None:
        """Before a step that takes this many bytes, and roughly this long."""
        self.go_on(seconds)
        self.exchange.account.hold(purpose, size)

    def go_on(self, seconds: float = 0.0) -> None:
        if (total := time.thread_time() + seconds) > _QUICK_SECONDS:
            self._turns.take(self.exchange, total)
        if self.exchange.failure:
            raise ApiError("the request has ended")

    def expect_text(self, characters: int, context_length: int | None = None) -> None:
        """Before tokenising, which stops early for a text that is far too long for a context."""
        if context_length is not None:
            characters = min(characters, 16 * context_length)
        self.expect("text", 300 * characters, 2e-6 * characters)
