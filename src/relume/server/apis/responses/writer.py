"""The response object, whole or as a stream of events. It is stored before the client hears that it has ended."""

import time
from collections.abc import Callable
from itertools import count

from relume.server.apis.responses.errors import failure_events, numbered
from relume.server.apis.responses.output import Json, Output, new_id
from relume.server.apis.responses.tools import Toolbox
from relume.server.chat import PreparedChat, read_output
from relume.server.errors import ApiError
from relume.server.generation import Outputs, ResponseWriter, Usage
from relume.types.statuses import GenerationFinishReason as Reason

Keep = Callable[[Json, list[Json]], None]  # takes a response's outcome and its output


class Writer(ResponseWriter):
    def __init__(self, prepared: PreparedChat, toolbox: Toolbox, settings: Json, keep: Keep | None) -> None:
        """`settings` are the fields that repeat the request."""
        self._tokenizer, self._reader, self._output = prepared.model.core.tokenizer, prepared.reader(), Output(toolbox)
        self._settings, self._keep = settings, keep
        self._outcome: Json = {"id": new_id("resp"), "object": "response", "created_at": int(time.time())}
        self._outcome |= {"status": "in_progress"} | dict.fromkeys(("error", "incomplete_details", "usage"))
        self._numbers, self._begun, self._cut_short = count(), False, False

    def whole(self, outputs: Outputs, usage: Usage) -> Json:
        self._read(outputs)
        return self._finish(usage)

    def events(self, outputs: Outputs, usage: Usage) -> bytes:
        if not outputs:
            return b""
        opening = self._opening()
        self._read(outputs)
        return self._write(opening + self._output.take_events())

    def last_events(self, usage: Usage) -> bytes:
        opening, response = self._opening(), self._finish(usage)
        last = {"type": f"response.{response['status']}", "response": response}
        return self._write([*opening, *self._output.take_events(), last])

    def keep_alive_events(self) -> bytes:
        """Not a comment: Codex gives up on a stream without events."""
        return self._write(self._opening() or [{"type": "response.in_progress", "response": self._response()}])

    def error_events(self, error: ApiError) -> bytes:
        return self._write(self._opening() + failure_events(error, self._response()))

    def _read(self, outputs: Outputs) -> None:
        for output in outputs.values():
            self._output.add(read_output(self._reader, output))
            self._cut_short = output.finish_reason == Reason.LENGTH

    def _finish(self, usage: Usage) -> Json:
        if self._cut_short:
            self._outcome |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self._outcome |= {"status": "completed", "completed_at": int(time.time())}
        self._output.end(self._outcome["status"])
        self._outcome["usage"] = self._usage(usage)
        if self._keep:
            self._keep(self._outcome, self._output.items)
        return self._response()

    def _usage(self, usage: Usage) -> Json:
        """The reader parts text, not tokens, so a thought is tokenised anew."""
        thought = sum(len(self._tokenizer.encode_ids(text, add_special_tokens=False)) for text in self._output.thoughts)
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": min(thought, usage.generated_tokens)},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        }

    def _response(self) -> Json:
        return self._outcome | self._settings | {"output": list(self._output.items)}

    def _opening(self) -> list[Json]:
        """The events with which a stream begins, once."""
        names, self._begun = () if self._begun else ("response.created", "response.in_progress"), True
        return [{"type": name, "response": self._response()} for name in names]

    def _write(self, events: list[Json]) -> bytes:
        return b"".join(numbered(event, next(self._numbers)) for event in events)
