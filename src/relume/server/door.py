"""What a request must pass before anything is done for it: the key and the size limit."""

import hmac

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from relume.server import limits
from relume.server.errors import ApiError

_CLIENT_LEFT = 499  # nginx's status for this; only the metrics see it


def check_key(request: Request, api_key: str | None) -> None:
    if api_key is None:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if not (scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode())):
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        raise ApiError(message, 401, code="invalid_api_key")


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
