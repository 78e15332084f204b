"""An answer as Ollama writes it: one object, or a stream of them, one a line."""

import json
import time
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from relume.answers.reader import Parts, Reader
from relume.server.apis.ollama.models import tagged, timestamp
from relume.server.apis.ollama.start import Start
from relume.server.chat import new_call_id, read_output
from relume.server.generation import Outputs, ResponseWriter, Usage, finite
from relume.server.transport import json_line
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationFinishReason as Reason

Json = dict[str, Any]
Shape = Callable[[Parts, int], Json]  # a route's fields for a piece of the answer, after so many calls


def _without_empty(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def as_message(parts: Parts, calls_before: int) -> Json:
    calls = [
        {"id": new_call_id(), "function": {"index": index, "name": call.name, "arguments": json.loads(call.arguments)}}
        for index, call in enumerate(parts.calls, calls_before)
    ]
    message = {"role": "assistant", "content": parts.content}
    return {"message": message | _without_empty(thinking=parts.reasoning, tool_calls=calls)}


def as_response(parts: Parts, calls_before: int) -> Json:
    return {"response": parts.content} | _without_empty(thinking=parts.reasoning)


def reply(name: str, fields: Json, done_reason: str = "") -> Json:
    ending = {"done": bool(done_reason)} | _without_empty(done_reason=done_reason)
    return {"model": name, "created_at": timestamp(time.time())} | fields | ending


# Clients parse every line, so a blank one will not do. This one suits both routes, before the model is known.
KEEP_ALIVE_LINE = json_line(reply("", as_message(Parts(), 0) | as_response(Parts(), 0)))


class ReplyWriter(ResponseWriter):
    def __init__(self, start: Start, shape: Shape, reader: Reader | None, context: Sequence[int] = ()) -> None:
        """Without a `reader`, all text is content. The answer's tokens are added to a `context`, if there is one."""
        self._start, self._shape, self._reader, self._context = start, shape, reader, list(context)
        self._name, self._calls, self._done_reason = tagged(start.model.card), 0, "stop"

    def whole(self, outputs: Outputs, usage: Usage) -> Json:
        fields = self._fields(*self._read(outputs[0]))
        return reply(self._name, fields, self._done_reason) | self._totals(usage)

    def events(self, outputs: Outputs, usage: Usage) -> bytes:
        if not outputs:
            return b""
        parts, logprobs = self._read(outputs[0])
        return json_line(reply(self._name, self._fields(parts, logprobs))) if parts != Parts() or logprobs else b""

    def last_events(self, usage: Usage) -> bytes:
        return json_line(reply(self._name, self._fields(Parts(), []), self._done_reason) | self._totals(usage))

    def keep_alive_events(self) -> bytes:
        return json_line(reply(self._name, self._fields(Parts(), [])))

    def _read(self, output: GenerationOutput) -> tuple[Parts, list[Json]]:
        if output.finish_reason == Reason.LENGTH:
            self._done_reason = "length"
        if self._context:
            self._context += output.generated_ids
        parts = read_output(self._reader, output) if self._reader else Parts(content=output.text)
        return parts, self._logprobs(output)

    def _fields(self, parts: Parts, logprobs: list[Json]) -> Json:
        fields = self._shape(parts, self._calls) | _without_empty(logprobs=logprobs)
        self._calls += len(parts.calls)
        return fields

    def _totals(self, usage: Usage) -> Json:
        return _without_empty(context=self._context) | {
            "total_duration": _nanoseconds(time.perf_counter() - self._start.arrived),
            "load_duration": _nanoseconds(self._start.load_seconds),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "prompt_eval_duration": _nanoseconds(usage.prompt_seconds),
            "eval_count": usage.generated_tokens,
            "eval_duration": _nanoseconds(usage.answer_seconds),
        }

    def _logprobs(self, output: GenerationOutput) -> list[Json]:
        if (top := self._start.sampling.top_logprobs) is None:
            return []
        core = self._start.model.core
        stop_ids = {*core.default_config.stop_token_ids, *core.tokenizer.infill_token_ids.values()}
        rows = zip(output.generated_ids, output.generated_log_probs, output.top_log_probs, strict=True)
        return [
            self._token(token, log_prob)
            | _without_empty(top_logprobs=[self._token(*item) for item in islice(likeliest.items(), top)])
            for token, log_prob, likeliest in rows
            if token not in stop_ids
        ]

    def _token(self, token: int, log_prob: float) -> Json:
        data = self._start.model.core.tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": finite(log_prob), "bytes": list(data)}


def _nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))
