"""The application: the routes of each API behind the key, and the server's own."""

from collections.abc import Sequence

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from relume.server.apis import APIS, dialect_of
from relume.server.auth import check_key
from relume.server.budget import MemoryBudget
from relume.server.catalog import Catalog, Listed
from relume.server.errors import ApiError, as_api_error
from relume.server.exchanges import Exchanges
from relume.server.page import page_routes
from relume.server.routing import Endpoint, Route, Routes
from relume.server.transport import json_response
from relume.types.errors import RelumeError
from relume.types.settings import brief


class Service:
    """Models behind the ASGI application `app`. A lone model is loaded at once, and several on their first use."""

    def __init__(
        self, models: Sequence[Listed], api_key: str | None, max_queue: int, queue_bytes: int, model_bytes: float = 0
    ) -> None:
        """`model_bytes` is what the loaded models may take together."""
        self._api_key = api_key
        self.exchanges = Exchanges(max_queue, MemoryBudget(queue_bytes))
        self.catalog = Catalog(models, model_bytes, self.exchanges)
        self.routes: list[Route] = []
        for api in APIS:
            api.add_routes(routes := Routes(api.dialect, self.exchanges, self.catalog))
            self.routes += routes.all

        self.app = app = Starlette()
        for kind in (RelumeError, HTTPException, Exception):
            app.add_exception_handler(kind, self._error)
        for route in self.routes:
            app.add_route(route.path, self._guarded(route.endpoint), [route.method])
        app.add_route("/health", self._health)
        app.add_route("/metrics", self._metrics)
        app.routes.extend(page_routes())

    @property
    def healthy(self) -> bool:
        return all(model.engine_loop.healthy for model in self.catalog.loaded.values())

    def metrics(self) -> bytes:
        loaded = self.catalog.loaded
        names = [card.name for card in self.catalog.cards if not card.parent]
        engines = {name: loaded[name].engine if name in loaded else None for name in names}
        return self.exchanges.metrics.render(engines)

    def close(self) -> None:
        self.catalog.close()

    def _guarded(self, endpoint: Endpoint) -> Endpoint:
        async def guarded(request: Request) -> Response:
            check_key(request, self._api_key)
            return await endpoint(request)

        return guarded

    async def _error(self, request: Request, error: Exception) -> Response:
        failure = self._lacking_route(request, error) if isinstance(error, HTTPException) else as_api_error(error)
        self.exchanges.metrics.count_error(failure.status)
        return dialect_of(request.scope["path"]).error_response(failure)

    def _lacking_route(self, request: Request, error: HTTPException) -> ApiError:
        path = request.scope["path"]
        if allowed := (error.headers or {}).get("Allow"):
            failure = ApiError(f"{brief(path)} takes {allowed}, not {request.method}", error.status_code)
            failure.headers = {"Allow": allowed}
            return failure
        message = f"Relume has no route {brief(path)}"
        # A client's base address often has /v1 once too often, or lacks it.
        meant = {"/v1" + path, path.removeprefix("/v1")} & {route.path for route in self.routes}
        advice = f"; it has {meant.pop()}, so check the client's base URL" if meant else ""
        return ApiError(message + advice, error.status_code, code="unknown_route")

    async def _health(self, request: Request) -> Response:
        if not self.healthy:
            raise ApiError("the model no longer runs; the server's log has the cause", 503)
        return json_response({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        return Response(self.metrics(), media_type=CONTENT_TYPE_LATEST)
