"""Every failure as a status and a message. Each API gives them its own shape."""

import logging

from relume.engine.request import Request
from relume.types.errors import BusyError, RelumeError

logger = logging.getLogger("relume")

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class ApiError(RelumeError):
    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers = _HEADERS.get(status, {})


def queue_full(limit: int) -> ApiError:
    message = f"{limit} requests are under way, which is the server's limit; try again shortly"
    return ApiError(message, 429, code="queue_full")


def why_ignored(request: Request) -> ApiError:
    """For a request that the engine could not go on with."""
    if request.outgrew_cache and not request.stats.generated_tokens:
        # Agents shorten their history at these words or this code, and that is the cure here too.
        cause = f"the prompt has {request.stats.prompt_tokens} tokens, over the maximum context length that fits"
        return ApiError(f"{cause}: {request.reason}", code="context_length_exceeded")
    return ApiError(request.reason, code="generation_failed")


def as_api_error(error: BaseException) -> ApiError:
    """What Relume raises on purpose is the request's fault. Anything else is logged, and its details stay here."""
    if isinstance(error, ApiError):
        error.__context__ = error.__cause__ = None
        return error.with_traceback(None)  # its frames would keep the request's body until a garbage collection
    if isinstance(error, RelumeError):
        return ApiError(str(error), 429 if isinstance(error, BusyError) else 400)
    logger.error("A request failed with %r", error, exc_info=error)
    return ApiError("the server failed on this request; its log has the cause", 500)
