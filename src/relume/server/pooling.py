"""A request of any API for vectors or scores: handing it to the engine, and its results to the client."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from starlette.responses import Response

from relume.engine.request import Request
from relume.engine.submission import Submission
from relume.server.catalog import Catalog
from relume.server.exchanges import Exchanges
from relume.server.preparation import Preparation, off_loop
from relume.server.responses import Dialect, ExchangeResponse
from relume.server.served import ServedRetriever


class Pooled:
    """The engine's results, in the order of the inputs."""

    def __init__(self, model: ServedRetriever, requests: list[Request]) -> None:
        self._retriever, self._requests = model.retriever, requests
        self.tokens = sum(request.stats.prompt_tokens for request in requests)

    @property
    def vectors(self) -> list[NDArray[np.float32]]:
        return list(map(self._retriever.vector, self._requests))

    @property
    def scores(self) -> list[float]:
        return list(map(self._retriever.score, self._requests))


class Pooling(NamedTuple):
    """What an API makes of a request's body."""

    model: ServedRetriever
    submissions: list[Submission]
    write: Callable[[Pooled], Response]  # it runs in a worker thread


class PoolingResponse(ExchangeResponse):
    def __init__(
        self,
        exchanges: Exchanges,
        catalog: Catalog,
        dialect: Dialect,
        prepare: Callable[[Preparation], Pooling | Response],
    ) -> None:
        """`prepare` gives a response if the request leaves the engine nothing to do."""
        super().__init__(exchanges, catalog, dialect)
        self._prepare = prepare

    async def _answer(self, preparation: Preparation) -> None:
        ready = await self._exchanges.prepare(self._exchange, partial(self._submit, preparation))
        if isinstance(ready, Pooling):
            while not await self._next_change():
                pass
            ready = await off_loop(partial(ready.write, Pooled(ready.model, self._exchange.requests)))
        await self._send_whole(ready)

    def _submit(self, preparation: Preparation) -> Pooling | Response:
        if isinstance(pooling := self._prepare(preparation), Pooling):
            for submission in pooling.submissions:
                pooling.model.submit(self._exchange, submission)
        return pooling
