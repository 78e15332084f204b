"""How an API declares its routes. Each is behind the key, and fails in the API's own shape."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from relume.server.bodies import Body
from relume.server.catalog import Catalog
from relume.server.exchanges import Exchanges
from relume.server.generation import GenerationResponse, Prepared
from relume.server.pooling import Pooling, PoolingResponse
from relume.server.preparation import Preparation
from relume.server.responses import Dialect, WorkerResponse
from relume.server.transport import json_response

Endpoint = Callable[[Request], Awaitable[Response]]


class Route(NamedTuple):
    method: str
    path: str
    endpoint: Endpoint
    body: type[Body] | None = None


class Routes:
    """Those of one API. The functions that it is given return JSON or a `Generation`, or raise an `ApiError`."""

    def __init__(self, dialect: Dialect, exchanges: Exchanges, catalog: Catalog) -> None:
        self._dialect, self._exchanges, self.catalog = dialect, exchanges, catalog
        self.all: list[Route] = []

    def generate(self, path: str, body: type[Body], prepare: Callable[[Any, Preparation], Prepared]) -> None:
        """`prepare` gets the body in a worker thread. It says first whether the exchange is `streaming`."""

        async def endpoint(request: Request) -> Response:
            return GenerationResponse(
                self._exchanges, self.catalog, self._dialect, lambda stage: prepare(stage.read(body), stage)
            )

        self.all.append(Route("POST", path, endpoint, body))

    def pool(self, path: str, body: type[Body], prepare: Callable[[Any, Preparation], Pooling | Response]) -> None:
        """For vectors or scores. `prepare` gets the body in a worker thread."""

        async def endpoint(request: Request) -> Response:
            return PoolingResponse(
                self._exchanges, self.catalog, self._dialect, lambda stage: prepare(stage.read(body), stage)
            )

        self.all.append(Route("POST", path, endpoint, body))

    def compute(self, path: str, body: type[Body], work: Callable[[Any, Preparation], Any]) -> None:
        """For a route that needs no engine. `work` gets the body in a worker thread."""

        async def endpoint(request: Request) -> Response:
            return WorkerResponse(
                self._exchanges, self.catalog, self._dialect, lambda stage: work(stage.read(body), stage)
            )

        self.all.append(Route("POST", path, endpoint, body))

    def look_up(self, path: str, work: Callable[[Request, Preparation], Any]) -> None:
        """A GET whose `work` runs in a worker thread. It must load no model: any web page can cause a GET."""

        async def endpoint(request: Request) -> Response:
            return WorkerResponse(self._exchanges, self.catalog, self._dialect, lambda stage: work(request, stage))

        self.all.append(Route("GET", path, endpoint))

    def show(self, path: str, tell: Callable[[Request], Any], method: str = "GET") -> None:
        """For a route without a body. `tell` runs on the event loop, so it must be quick."""

        async def endpoint(request: Request) -> Response:
            return json_response(tell(request))

        self.all.append(Route(method, path, endpoint))


class Api(NamedTuple):
    paths: tuple[str, ...]  # the beginnings of the paths that speak its dialect, also of those that are lacking
    dialect: Dialect
    add_routes: Callable[[Routes], None]
