"""A failure as the events that end a stream."""

from typing import Any

from relume.server.errors import ApiError
from relume.server.openai_errors import error_object
from relume.server.transport import server_sent_event


def failure_events(error: ApiError, response: dict[str, Any]) -> list[dict[str, Any]]:
    """The `openai` client raises at the first, if it has the key `error`. Codex reads only the second."""
    described = error_object(error)
    failed = response | {"status": "failed", "error": {"code": _failure_code(error), "message": str(error)}}
    return [described | {"type": "error", "error": described}, {"type": "response.failed", "response": failed}]


def error_events(error: ApiError) -> bytes:
    """For a stream whose response is not known here."""
    events = failure_events(error, {"object": "response", "output": []})
    return b"".join(numbered(event, number) for number, event in enumerate(events))


def numbered(event: dict[str, Any], number: int) -> bytes:
    return server_sent_event(event | {"sequence_number": number}, event["type"])


def _failure_code(error: ApiError) -> str:
    """By this, Codex decides whether to try again."""
    if error.code == "context_length_exceeded":
        return error.code
    return "rate_limit_exceeded" if error.status == 429 else "server_error" if error.status >= 500 else "invalid_prompt"
