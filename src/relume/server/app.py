"""The application: the routes of each API behind the key, and the server's own."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from relume.prompts.prompt import Prompt
from relume.runtime.core import Core
from relume.server.apis.openai.errors import error_response
from relume.server.apis.openai.routes import OpenAiApi
from relume.server.auth import check_key
from relume.server.budget import MemoryBudget
from relume.server.engine_loop import EngineLoop
from relume.server.errors import ApiError, as_api_error
from relume.server.page import page_routes
from relume.server.transport import json_response
from relume.types.errors import ConfigError, RelumeError
from relume.types.generation_config import GenerationConfig
from relume.types.structured_output import StructuredOutputConfig

Endpoint = Callable[[Request], Awaitable[Response]]


class Service:
    """One model behind the ASGI application `app`."""

    def __init__(self, core: Core, api_key: str | None, max_queue: int, queue_bytes: int) -> None:
        self._api_key = api_key
        core.tokenizer.warm_up()
        _index_vocabulary(core)
        self.engine_loop = EngineLoop(core.engine, max_queue, MemoryBudget(queue_bytes))
        self.app = app = FastAPI(openapi_url=None)
        for kind in (RelumeError, HTTPException, Exception):
            app.add_exception_handler(kind, self._error)
        for method, path, endpoint in OpenAiApi(core, self.engine_loop).routes():
            app.add_route(path, self._guarded(endpoint), [method])
        app.add_route("/health", self._health)
        app.add_route("/metrics", self._metrics)
        app.routes.extend(page_routes())

    def _guarded(self, endpoint: Endpoint) -> Endpoint:
        async def guarded(request: Request) -> Response:
            check_key(request, self._api_key)
            return await endpoint(request)

        return guarded

    async def _error(self, request: Request, error: Exception) -> Response:
        failure = as_api_error(error)
        self.engine_loop.metrics.count_error(failure.status)
        return error_response(failure)

    async def _health(self, request: Request) -> Response:
        if not self.engine_loop.healthy:
            raise ApiError("the model no longer runs; the server's log has the cause", 503)
        return json_response({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        return Response(self.engine_loop.metrics.render(), media_type=CONTENT_TYPE_LATEST)


def _index_vocabulary(core: Core) -> None:
    """The first grammar does this, with the GIL held, so it had better come before any stream."""
    config = GenerationConfig(max_new_tokens=1, structured_output_config=StructuredOutputConfig(regex="."))
    try:
        core.engine.check(Prompt([0]).submission(config))
    except ConfigError:
        return  # only the requests that need a grammar have to hear of it
