"""The routes of Ollama's API, and its error object."""

from functools import partial
from typing import NoReturn

from starlette.requests import Request
from starlette.responses import Response

from relume import __version__
from relume.server.apis.ollama.chat import chat
from relume.server.apis.ollama.embed import embed, embed_one
from relume.server.apis.ollama.generate import generate
from relume.server.apis.ollama.models import list_loaded, list_models, show_model
from relume.server.apis.ollama.replies import KEEP_ALIVE_LINE
from relume.server.apis.ollama.schemas import ChatRequest, EmbedRequest, GenerateRequest, OlderEmbedRequest, ShowRequest
from relume.server.errors import ApiError
from relume.server.responses import Dialect
from relume.server.routing import Api, Routes
from relume.server.transport import json_line, json_response

# Editors turn away a server with a low number, so this is the first Ollama that had all the fields which are read here.
_OLLAMA_VERSION = "0.12.11"

_NO_STORE = "Relume cannot {} models; it serves those that `relume serve` was given, which /api/tags lists"


def _add_routes(routes: Routes) -> None:
    catalog = routes.catalog
    routes.generate("/api/chat", ChatRequest, partial(chat, catalog))
    routes.generate("/api/generate", GenerateRequest, partial(generate, catalog))
    routes.show("/api/version", lambda request: {"version": _OLLAMA_VERSION, "relume": __version__})
    routes.show("/api/tags", partial(list_models, catalog))
    routes.show("/api/ps", partial(list_loaded, catalog))
    routes.compute("/api/show", ShowRequest, partial(show_model, catalog))
    routes.pool("/api/embed", EmbedRequest, partial(embed, catalog))
    routes.pool("/api/embeddings", OlderEmbedRequest, partial(embed_one, catalog))
    for verb in ("pull", "push", "create", "copy", "delete"):
        routes.show(f"/api/{verb}", partial(_lack, _NO_STORE.format(verb)), "DELETE" if verb == "delete" else "POST")


def _lack(message: str, request: Request) -> NoReturn:
    raise ApiError(message, 501)


def _error_response(error: ApiError) -> Response:
    return json_response({"error": str(error)}, error.status, error.headers)


def _error_line(error: ApiError) -> bytes:
    return json_line({"error": str(error)})


OLLAMA = Api(("/api/",), Dialect(_error_response, _error_line, "application/x-ndjson", KEEP_ALIVE_LINE), _add_routes)
