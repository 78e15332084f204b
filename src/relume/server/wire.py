"""JSON as it is sent: in ASCII, since some clients split a stream's lines at U+2028 too."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

END_OF_STREAM = b"data: [DONE]\n\n"

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def event(body: Any) -> bytes:
    return f"data: {_encode(body)}\n\n".encode()
