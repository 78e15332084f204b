"""A failure as a response, and as the events that end a stream."""

from typing import Any

from starlette.responses import Response

from relume.server.errors import ApiError
from relume.server.transport import json_response, server_sent_event

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_response(error: ApiError) -> Response:
    return json_response({"error": _described(error)}, error.status, error.headers)


def failure_events(error: ApiError, response: dict[str, Any]) -> list[dict[str, Any]]:
    """The `openai` client raises at the first, if it has the key `error`. Codex reads only the second."""
    described = _described(error)
    failed = response | {"status": "failed", "error": {"code": _failure_code(error), "message": str(error)}}
    return [described | {"type": "error", "error": described}, {"type": "response.failed", "response": failed}]


def error_events(error: ApiError) -> bytes:
    """For a stream whose response is not known here."""
    events = failure_events(error, {"object": "response", "output": []})
    return b"".join(numbered(event, number) for number, event in enumerate(events))


def numbered(event: dict[str, Any], number: int) -> bytes:
    return server_sent_event(event | {"sequence_number": number}, event["type"])


def _described(error: ApiError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "invalid_request_error")
    return {"message": str(error), "type": kind, "param": error.param, "code": error.code}


def _failure_code(error: ApiError) -> str:
    """By this, Codex decides whether to try again."""
    if error.code == "context_length_exceeded":
        return error.code
    return "rate_limit_exceeded" if error.status == 429 else "server_error" if error.status >= 500 else "invalid_prompt"
