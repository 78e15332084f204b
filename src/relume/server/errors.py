"""Every failure leaves as OpenAI's error object."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from relume.server.wire import json_response
from relume.types.errors import RelumeError

logger = logging.getLogger("relume")

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(RelumeError):
    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, _HEADERS.get(self.status))


def as_api_error(error: Exception) -> ApiError:
    """What Relume raises on purpose is the request's fault. Anything else is logged, and its details stay here."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RelumeError):
        return ApiError(str(error))
    if isinstance(error, HTTPException):
        return ApiError(f"{error.detail}; the API is under /v1", error.status_code)
    logger.error("A request failed with %r", error, exc_info=error)
    return ApiError("the server failed on this request; its log has the cause", 500)
