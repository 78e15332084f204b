"""The events that end OpenAI's streams."""

from relume.server.errors import ApiError
from relume.server.openai_errors import error_object
from relume.server.transport import server_sent_event

END_OF_STREAM = b"data: [DONE]\n\n"


def error_events(error: ApiError) -> bytes:
    """For a stream that has begun."""
    return server_sent_event({"error": error_object(error)}) + END_OF_STREAM
