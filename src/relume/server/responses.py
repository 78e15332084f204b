"""A request with a body, from its admission to its last byte."""

import asyncio
from abc import ABC, abstractmethod
from asyncio import FIRST_COMPLETED
from collections.abc import Callable
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from relume.server import limits
from relume.server.catalog import Catalog
from relume.server.errors import ApiError, as_api_error, why_ignored
from relume.server.exchange import Exchange
from relume.server.exchanges import Exchanges
from relume.server.preparation import Preparation
from relume.server.transport import client_left, json_response, read_body
from relume.server.unknown_fields import ignored_header
from relume.types.statuses import GenerationStatus

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]  # the second is for nginx


class Dialect(NamedTuple):
    """What an API may have to send before it knows what a request asks for."""

    error_response: Callable[[ApiError], Response]
    error_events: Callable[[ApiError], bytes]  # they end a stream that has begun
    stream_type: str
    keep_alive: bytes  # what a stream's readers pass over


class ExchangeResponse(Response, ABC):
    """Holds a place in the queue from before the upload, and its memory until the client has taken the answer.

    The status waits for the first of the answer, so that a quick failure gets its own. A stream waits only briefly.
    """

    def __init__(self, exchanges: Exchanges, catalog: Catalog, dialect: Dialect) -> None:
        super().__init__()
        self._exchanges, self._catalog, self._dialect = exchanges, catalog, dialect
        self._exchange: Exchange
        self._send: Send
        self._sending = asyncio.Lock()
        self._begun = False  # whether the status has been sent
        self._ending = False  # whether all the rest is being sent, so that nothing can fail any more
        self._silent = True  # since the last chance for a keep-alive

    @abstractmethod
    async def _answer(self, preparation: Preparation) -> None:
        """Cancelled when the exchange fails."""

    def _keep_alive_events(self) -> bytes:
        return self._dialect.keep_alive

    def _error_events(self, failure: ApiError) -> bytes:
        return self._dialect.error_events(failure)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._exchange, self._send = self._exchanges.admit(), send
        answering = asyncio.create_task(self._receive_and_answer(Request(scope, receive)))
        failing = asyncio.create_task(self._exchange.failed.wait())
        try:
            while not (answering.done() or failing.done()):
                await asyncio.wait([answering, failing], timeout=limits.KEEP_ALIVE_SECONDS, return_when=FIRST_COMPLETED)
                if not (answering.done() or failing.done()):
                    await self._keep_alive()
            if self._ending:
                await answering
            elif failure := self._exchange.failure:
                answering.cancel()
                await self._send_failure(failure)
        finally:
            answering.cancel()
            failing.cancel()
            self._exchanges.release(self._exchange)

    async def _receive_and_answer(self, request: Request) -> None:
        exchange, watcher = self._exchange, None
        try:
            body = await read_body(request, exchange.account)
            preparation, body = Preparation(exchange, self._exchanges.turns, self._catalog, body), b""
            watcher = asyncio.create_task(self._watch(request.receive))
            await self._answer(preparation)
        except Exception as error:
            exchange.cancel(as_api_error(error))
        finally:
            if watcher:
                watcher.cancel()

    async def _next_change(self) -> bool:
        """Returns whether all output is there."""
        exchange = self._exchange
        await exchange.changed.wait()
        exchange.changed.clear()
        done = exchange.done  # first, since the engine's thread sets a status before it is done
        if exchange.failure:
            raise exchange.failure
        for request in exchange.requests:
            if request.status == GenerationStatus.IGNORED:
                raise why_ignored(request)
        return done

    async def _watch(self, receive: Receive) -> None:
        self._exchange.cancel(await client_left(receive))

    async def _keep_alive(self) -> None:
        if self._exchange.streaming and self._silent and not (self._ending or self._sending.locked()):
            await self._send_events(self._keep_alive_events())
        self._silent = True

    async def _send_failure(self, failure: ApiError) -> None:
        self._exchanges.metrics.count_error(failure.status)
        if self._begun:
            await self._send_events(self._error_events(failure), last=True)
        else:
            await self._send_whole(self._dialect.error_response(failure))

    async def _send_whole(self, response: Response) -> None:
        await self._send_bytes(response.status_code, response.raw_headers, bytes(response.body), last=True)

    async def _send_events(self, events: bytes, last: bool = False) -> None:
        content_type = b"content-type", f"{self._dialect.stream_type}; charset=utf-8".encode()
        await self._send_bytes(200, [content_type, *_STREAM_HEADERS], events, last)

    async def _send_bytes(self, status: int, headers: list[tuple[bytes, bytes]], data: bytes, last: bool) -> None:
        self._ending, self._silent = last, False
        async with self._sending:
            if not self._begun:
                headers = headers + ignored_header(self._exchange.ignored)
                await self._send({"type": "http.response.start", "status": status, "headers": headers})
                self._begun = True
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
            if last:  # this message waits until the client has taken most of the others
                await self._send({"type": "http.response.body", "body": b""})


class WorkerResponse(ExchangeResponse):
    """For a route that needs no engine: `work` makes all of its answer."""

    def __init__(
        self, exchanges: Exchanges, catalog: Catalog, dialect: Dialect, work: Callable[[Preparation], Any]
    ) -> None:
        super().__init__(exchanges, catalog, dialect)
        self._work = work

    async def _answer(self, preparation: Preparation) -> None:
        response = await self._exchanges.prepare(self._exchange, lambda: json_response(self._work(preparation)))
        self._exchange.account.close()
        self._exchange.account.record("answer", 3 * len(response.body))
        await self._send_whole(response)
