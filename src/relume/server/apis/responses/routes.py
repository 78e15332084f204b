"""The routes of the Responses API."""

from functools import partial

from pydantic_core import from_json
from starlette.requests import Request

from relume.server.apis.responses.create import response_generation
from relume.server.apis.responses.errors import error_events
from relume.server.apis.responses.output import Json
from relume.server.apis.responses.schemas import ResponseRequest
from relume.server.apis.responses.store import ResponseStore
from relume.server.errors import ApiError
from relume.server.openai_errors import error_response
from relume.server.preparation import Preparation
from relume.server.responses import Dialect
from relume.server.routing import Api, Routes
from relume.server.transport import KEEP_ALIVE_COMMENT

# With the id's prefix, so that a route that we lack, such as /v1/responses/compact, is not taken for an id.
_ONE_RESPONSE = "/v1/responses/resp_{id}"


def _add_routes(routes: Routes) -> None:
    store = ResponseStore()
    routes.generate("/v1/responses", ResponseRequest, partial(response_generation, store))
    routes.look_up(_ONE_RESPONSE, partial(_retrieve, store))
    routes.show(_ONE_RESPONSE, partial(_delete, store), "DELETE")


def _retrieve(store: ResponseStore, request: Request, preparation: Preparation) -> Json:
    if request.query_params.get("stream", "false") != "false":
        raise ApiError("a stored response cannot be streamed again", param="stream", code="unsupported_parameter")
    stored = store.get(_id_in(request))
    output = [from_json(item) for item in stored.output.values()]
    return {**from_json(stored.outcome), **from_json(stored.settings), "output": output}


def _delete(store: ResponseStore, request: Request) -> Json:
    store.delete(_id_in(request))
    return {"id": _id_in(request), "object": "response", "deleted": True}


def _id_in(request: Request) -> str:
    return f"resp_{request.path_params['id']}"


_DIALECT = Dialect(error_response, error_events, "text/event-stream", KEEP_ALIVE_COMMENT)
RESPONSES = Api(("/v1/responses",), _DIALECT, _add_routes)
