"""Anthropic's error object."""

from typing import Any

from starlette.responses import Response

from relume.server.apis.anthropic.events import event
from relume.server.errors import ApiError
from relume.server.transport import json_response

OVERFLOW = "context_length_exceeded"  # the core's code for a prompt that does not fit
NO_THREADS = "thread_unsupported_request"  # at this, the client's tool runner sends whole chats instead

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_response(error: ApiError) -> Response:
    return json_response({"type": "error", "error": _object(error)}, error.status, error.headers)


def error_events(error: ApiError) -> bytes:
    """For a stream that has begun."""
    return event("error", error=_object(error))


def _object(error: ApiError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    if error.code == OVERFLOW:  # agents compact their history at these words
        return {"type": kind, "message": f"prompt is too long: {error}"}
    details = {"details": {"error_code": NO_THREADS}} if error.code == NO_THREADS else {}
    return {"type": kind, "message": str(error), **details}
