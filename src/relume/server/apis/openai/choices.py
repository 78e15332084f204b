"""The envelope that chat completions and completions share: `choices` and `usage`, whole or in chunks."""

import secrets
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from relume.server.apis.openai.errors import END_OF_STREAM
from relume.server.apis.openai.schemas import GenerationRequest
from relume.server.generation import Outputs, ResponseWriter, Usage
from relume.server.transport import server_sent_event
from relume.types.results import GenerationOutput


class Choice(Protocol):
    """One sequence. Both methods give items of `choices`, without the index."""

    def pieces(self, output: GenerationOutput) -> list[dict[str, Any]]:
        """For a stream, from what is new: one for each chunk to send."""

    def whole(self, output: GenerationOutput) -> dict[str, Any]: ...


class ObjectNames(NamedTuple):
    id_prefix: str
    whole: str
    chunk: str


class ChoicesWriter(ResponseWriter):
    def __init__(self, model: str, body: GenerationRequest, names: ObjectNames, choices: Sequence[Choice]) -> None:
        self._choices, self._streams_usage = choices, body.stream_options.include_usage
        self._head = {
            "id": f"{names.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
            "object": names.chunk if body.stream else names.whole,
        }

    def whole(self, outputs: Outputs, usage: Usage) -> dict[str, Any]:
        choices = [{"index": index, **self._choices[index].whole(output)} for index, output in outputs.items()]
        return self._head | {"choices": choices, "usage": _usage(usage)}

    def events(self, outputs: Outputs, usage: Usage) -> bytes:
        head = self._head | ({"usage": None} if self._streams_usage else {})
        return b"".join(
            server_sent_event(head | {"choices": [{"index": index, **piece}]})
            for index, output in outputs.items()
            for piece in self._choices[index].pieces(output)
        )

    def last_events(self, usage: Usage) -> bytes:
        if not self._streams_usage:
            return END_OF_STREAM
        return server_sent_event(self._head | {"usage": _usage(usage), "choices": []}) + END_OF_STREAM


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def token_text(data: bytes) -> str:
    """A token that is not whole characters is spelt as at OpenAI, so that no two look alike."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
