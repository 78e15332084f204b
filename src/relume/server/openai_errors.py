"""OpenAI's error object, which both of its APIs use."""

from typing import Any

from starlette.responses import Response

from relume.server.errors import ApiError
from relume.server.transport import json_response

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_object(error: ApiError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "invalid_request_error")
    return {"message": str(error), "type": kind, "param": error.param, "code": error.code}


def error_response(error: ApiError) -> Response:
    return json_response({"error": error_object(error)}, error.status, error.headers)
