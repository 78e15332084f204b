"""HTTP as every API uses it: a body comes in, JSON or events go out, and the client may leave."""

import asyncio
import json
from collections.abc import Iterable, Mapping
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive

from relume.server import limits
from relume.server.budget import Account
from relume.server.errors import ApiError

_CLIENT_LEFT = 499  # nginx's status for this; only the metrics see it

KEEP_ALIVE_COMMENT = b": keep-alive\n\n"  # readers of server-sent events pass over it

# In ASCII, since some clients split a stream's lines at U+2028 too.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


async def read_body(request: Request, account: Account) -> bytes:
    """Refuses by the declared length if there is one, and else as soon as too much has come.

    Only bytes that have come are counted, so that a client cannot reserve the budget by promising them.
    """
    _check_length(int(request.headers.get("content-length", 0)))
    body, now = bytearray(), asyncio.get_running_loop().time
    deadline = now() + limits.UPLOAD_SECONDS
    try:
        async with asyncio.timeout_at(deadline) as timeout:
            async for chunk in request.stream():
                _check_length(length := len(body) + len(chunk))
                account.hold("body", 2 * length)  # it is copied at the end
                body += chunk
                deadline = min(deadline + len(chunk) / limits.UPLOAD_BYTES_PER_SECOND, now() + limits.UPLOAD_SECONDS)
                timeout.reschedule(deadline)
        return bytes(body)
    except ClientDisconnect:
        raise ApiError("the client left before its request was complete", _CLIENT_LEFT) from None
    except TimeoutError:
        raise ApiError(f"the upload stalled after {len(body):,} bytes; send the request again", 408) from None
    finally:
        body.clear()  # an error's traceback would keep it


def _check_length(length: int) -> None:
    if length > limits.BODY_BYTES:
        raise ApiError(f"the body is over the limit of {limits.BODY_BYTES // 2**20} MiB; send less", 413)


async def client_left(receive: Receive) -> ApiError:
    """Returns when the client has gone. The body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass
    return ApiError("the client left", _CLIENT_LEFT)


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def long_json_response(body: Mapping[str, Any], key: str, items: Iterable[Any]) -> Response:
    """`body`, with `items` as a list under `key`. Encoding them in one call would hold the GIL for seconds."""
    start = _encode({**body, key: []}).removesuffix("]}")
    return Response(f"{start}{','.join(map(_encode, items))}]}}", media_type="application/json")


def server_sent_event(body: Any, name: str = "") -> bytes:
    return (f"event: {name}\n" * bool(name) + f"data: {_encode(body)}\n\n").encode()


def json_line(body: Any) -> bytes:
    return f"{_encode(body)}\n".encode()
