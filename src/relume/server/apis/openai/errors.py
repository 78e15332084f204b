"""OpenAI's error object, and the event that ends its streams."""

from typing import Any

from starlette.responses import Response

from relume.server.errors import ApiError
from relume.server.transport import json_response, server_sent_event

END_OF_STREAM = b"data: [DONE]\n\n"

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_response(error: ApiError) -> Response:
    return json_response(_body(error), error.status, error.headers)


def error_events(error: ApiError) -> bytes:
    """For a stream that has begun."""
    return server_sent_event(_body(error)) + END_OF_STREAM


def _body(error: ApiError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
