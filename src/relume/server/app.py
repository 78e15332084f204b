"""The routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from relume.engine.submission import Submission
from relume.runtime.core import Core
from relume.server.chat import chat_task
from relume.server.completions import completion_task
from relume.server.conversation import encode_conversation
from relume.server.dialect import Dialect
from relume.server.door import check_key, read_body
from relume.server.errors import ApiError, as_api_error
from relume.server.reply import Reply
from relume.server.schemas import DetokenizeRequest, TokenizeRequest
from relume.server.stepper import Stepper
from relume.server.task import check_text_length
from relume.server.wire import json_response
from relume.types.errors import ConfigError, RelumeError
from relume.types.generation_config import GenerationConfig
from relume.types.structured_output import StructuredOutputConfig

Route = Callable[[Request], Awaitable[Response]]

PAGE = {
    "/": ("index.html", "text/html"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/chat.css": ("chat.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


class Service:
    """One model behind the ASGI application `app`."""

    def __init__(self, core: Core, api_key: str | None, max_queue: int) -> None:
        self._core, self._api_key, self._started = core, api_key, int(time.time())
        self._dialect = Dialect(core.tokenizer)
        _index_vocabulary(core)
        self.stepper = Stepper(core.engine, max_queue)
        self.app = app = FastAPI(openapi_url=None)
        for kind in (RelumeError, HTTPException, Exception):
            app.add_exception_handler(kind, self._error)
        app.add_route("/v1/chat/completions", self._guarded(self._chat), ["POST"])
        app.add_route("/v1/completions", self._guarded(self._complete), ["POST"])
        app.add_route("/v1/models", self._guarded(self._models))
        app.add_route("/v1/models/{name:path}", self._guarded(self._model))
        app.add_route("/tokenize", self._guarded(partial(self._in_thread, self._tokenize)), ["POST"])
        app.add_route("/detokenize", self._guarded(partial(self._in_thread, self._detokenize)), ["POST"])
        app.add_route("/health", self._health)
        app.add_route("/metrics", self._metrics)
        for path, (name, media_type) in PAGE.items():
            app.add_route(path, partial(_page, (files("relume.server") / "page" / name).read_bytes(), media_type))

    def _guarded(self, route: Route) -> Route:
        async def guarded(request: Request) -> Response:
            check_key(request, self._api_key)
            return await route(request)

        return guarded

    async def _error(self, request: Request, error: Exception) -> Response:
        failure = as_api_error(error)
        self.stepper.metrics.count_error(failure.status)
        return failure.response()

    async def _chat(self, request: Request) -> Response:
        return Reply(self._core, self.stepper, partial(chat_task, self._core, self._dialect, await read_body(request)))

    async def _complete(self, request: Request) -> Response:
        return Reply(self._core, self.stepper, partial(completion_task, self._core, await read_body(request)))

    async def _in_thread(self, work: Callable[[bytes], dict[str, Any]], request: Request) -> Response:
        data = await read_body(request)
        return await self.stepper.prepare(self.stepper.admit(), lambda: json_response(work(data)))

    def _tokenize(self, data: bytes) -> dict[str, Any]:
        core, body = self._core, TokenizeRequest.read(data)
        given = body.model_fields_set - {"model"}
        if body.prompt is not None and given <= {"prompt", "add_special_tokens"}:
            check_text_length(core, len(body.prompt), "prompt")
            tokens = core.tokenizer.encode_ids(body.prompt, body.add_special_tokens)
        elif body.messages and given <= {"messages", "tools", "chat_template_kwargs"}:
            tokens = encode_conversation(
                core, self._dialect, body.messages, body.tools, body.chat_template_kwargs
            ).tokens
        else:
            raise ApiError("give prompt (with add_special_tokens), or messages (with tools and chat_template_kwargs)")
        return {"tokens": tokens, "count": len(tokens), "max_model_len": core.context_length}

    def _detokenize(self, data: bytes) -> dict[str, Any]:
        tokens = DetokenizeRequest.read(data).tokens
        return {"prompt": self._core.tokenizer.decode(tokens, skip_special_tokens=False) if tokens else ""}

    def _card(self) -> dict[str, Any]:
        card = {"id": self._core.name, "object": "model", "created": self._started, "owned_by": "relume"}
        return card | {"max_model_len": self._core.context_length}

    async def _models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def _model(self, request: Request) -> Response:
        if request.path_params["name"] != self._core.name:
            raise ApiError(f"this server's one model is {self._core.name}", 404, "model", "model_not_found")
        return json_response(self._card())

    async def _health(self, request: Request) -> Response:
        if not self.stepper.healthy:
            raise ApiError("the engine has stopped; restart the server", 503)
        return json_response({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        return Response(self.stepper.metrics.render(), media_type=CONTENT_TYPE_LATEST)


async def _page(content: bytes, media_type: str, request: Request) -> Response:
    return Response(content, headers=_PAGE_HEADERS, media_type=media_type)


def _index_vocabulary(core: Core) -> None:
    """The first grammar does this, with the GIL held, so it had better come before any stream."""
    config = GenerationConfig(max_new_tokens=1, structured_output_config=StructuredOutputConfig(regex="."))
    try:
        core.engine.check(Submission([0], config))
    except ConfigError:
        return  # only the requests that need a grammar have to hear of it
