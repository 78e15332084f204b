"""The routes of OpenAI's API, and those for tokens that other servers have added to it."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from relume.answers.answer_format import AnswerFormat
from relume.runtime.core import Core
from relume.server.apis.openai.chat import chat_generation
from relume.server.apis.openai.completions import completion_generation
from relume.server.apis.openai.errors import error_events, error_response
from relume.server.apis.openai.messages import read_chat
from relume.server.apis.openai.schemas import DetokenizeRequest, TokenizeRequest
from relume.server.chat import encode_chat
from relume.server.engine_loop import EngineLoop
from relume.server.errors import ApiError
from relume.server.generation import GenerationResponse
from relume.server.limits import check_text_length
from relume.server.preparation import Preparation
from relume.server.responses import Dialect, WorkerResponse
from relume.server.transport import KEEP_ALIVE_COMMENT, json_response

_DIALECT = Dialect(error_response, error_events, "text/event-stream", KEEP_ALIVE_COMMENT)


class OpenAiApi:
    def __init__(self, core: Core, engine_loop: EngineLoop) -> None:
        self._core, self._engine_loop, self._started = core, engine_loop, int(time.time())
        self._form = AnswerFormat(core.tokenizer)

    def routes(self) -> list[tuple[str, str, Callable[[Request], Awaitable[Response]]]]:
        return [
            ("POST", "/v1/chat/completions", self._chat),
            ("POST", "/v1/completions", self._complete),
            ("GET", "/v1/models", self._models),
            ("GET", "/v1/models/{name:path}", self._model),
            ("POST", "/tokenize", partial(self._in_thread, self._tokenize)),
            ("POST", "/detokenize", partial(self._in_thread, self._detokenize)),
        ]

    async def _chat(self, request: Request) -> Response:
        return GenerationResponse(self._engine_loop, _DIALECT, partial(chat_generation, self._core, self._form))

    async def _complete(self, request: Request) -> Response:
        return GenerationResponse(self._engine_loop, _DIALECT, partial(completion_generation, self._core))

    async def _in_thread(self, work: Callable[[Preparation], dict[str, Any]], request: Request) -> Response:
        return WorkerResponse(self._engine_loop, _DIALECT, work)

    def _tokenize(self, preparation: Preparation) -> dict[str, Any]:
        core, body = self._core, preparation.read(TokenizeRequest)
        given = body.model_fields_set - {"model"}
        if body.prompt is not None and given <= {"prompt", "add_special_tokens"}:
            check_text_length(len(body.prompt), core.context_length, "prompt")
            preparation.expect_text(len(body.prompt))
            tokens = core.tokenizer.encode_ids(body.prompt, body.add_special_tokens)
        elif body.messages and given <= {"messages", "tools", "chat_template_kwargs"}:
            chat = read_chat(body.messages, body.tools, body.chat_template_kwargs)
            tokens = encode_chat(core, self._form, chat, preparation, must_fit=False).tokens
        else:
            raise ApiError("give prompt (with add_special_tokens), or messages (with tools and chat_template_kwargs)")
        return {"tokens": tokens, "count": len(tokens), "max_model_len": core.context_length}

    def _detokenize(self, preparation: Preparation) -> dict[str, Any]:
        tokens = preparation.read(DetokenizeRequest).tokens
        preparation.expect_text(len(tokens))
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
