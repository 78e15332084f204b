"""HTTP as every API uses it: a body comes in, JSON or events go out, and the client may leave."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive

from relume.server import limits
from relume.server.errors import ApiError

_CLIENT_LEFT = 499  # nginx's status for this; only the metrics see it

# In ASCII, since some clients split a stream's lines at U+2028 too.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


async def read_body(request: Request) -> bytes:
    """Refuses by the declared length if there is one, and else as soon as too much has come."""
    too_large = ApiError(f"the body is over the limit of {limits.BODY_BYTES // 2**20} MiB; send less", 413)
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limits.BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError("the client left before its request was complete", _CLIENT_LEFT) from None
    return bytes(body)


async def client_left(receive: Receive) -> ApiError:
    """Returns when the client has gone. The body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass
    return ApiError("the client left", _CLIENT_LEFT)


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def server_sent_event(body: Any) -> bytes:
    return f"data: {_encode(body)}\n\n".encode()
