"""An answer as Anthropic's message, whole or in events."""

import json
import secrets
from typing import Any

from relume.answers.reader import Reader
from relume.answers.tools import ToolCall
from relume.server.apis.anthropic.events import Block, BlockStream, event
from relume.server.apis.anthropic.schemas import MessagesRequest
from relume.server.apis.anthropic.thinking import signature_of
from relume.server.chat import new_call_id, read_output
from relume.server.generation import Outputs, ResponseWriter, Usage
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationFinishReason as Reason


class MessageWriter(ResponseWriter):
    def __init__(self, model: str, body: MessagesRequest, reader: Reader) -> None:
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        self._reader, self._max_tokens = reader, body.max_tokens
        self._wants_thoughts, self._hides_thoughts = body.thinking.is_on, body.thinking.display == "omitted"
        self._stream = BlockStream(self._hides_thoughts)
        self._begun = self._called = False
        self._last = GenerationOutput()

    def whole(self, outputs: Outputs, usage: Usage) -> dict[str, Any]:
        content = [self._signed(block) if block["type"] == "thinking" else block for block in self._read(outputs)]
        return self._head | {"content": content, **self._ending(usage), "usage": self._usage(usage)}

    def events(self, outputs: Outputs, usage: Usage) -> bytes:
        """The first waits for output, since it tells how much of the prompt was cached."""
        return self._start(usage) + b"".join(map(self._stream.add, self._read(outputs))) if outputs else b""

    def last_events(self, usage: Usage) -> bytes:
        ending = event("message_delta", delta=self._ending(usage), usage=self._usage(usage))
        return self._start(usage) + self._stream.close() + ending + event("message_stop")

    def _start(self, usage: Usage) -> bytes:
        if self._begun:
            return b""
        self._begun = True
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        counts = self._usage(usage) | {"output_tokens": 0}
        return event("message_start", message=self._head | empty | {"usage": counts})

    def _read(self, outputs: Outputs) -> list[Block]:
        """A client that has not asked for thoughts takes the first block for the text."""
        self._last = output = outputs[0] if self._max_tokens else GenerationOutput(finish_reason=Reason.LENGTH)
        parts = read_output(self._reader, output)
        self._called |= bool(parts.calls)
        blocks = [{"type": "thinking", "thinking": parts.reasoning}] if parts.reasoning and self._wants_thoughts else []
        blocks += [{"type": "text", "text": parts.content}] if parts.content else []
        return [*blocks, *map(_tool_use, parts.calls)]

    def _signed(self, thought: Block) -> Block:
        shown, hidden = ("", thought["thinking"]) if self._hides_thoughts else (thought["thinking"], "")
        return thought | {"thinking": shown, "signature": signature_of(hidden)}

    def _ending(self, usage: Usage) -> dict[str, str | None]:
        if self._last.finish_reason == Reason.LENGTH:
            reason = "max_tokens" if usage.generated_tokens >= self._max_tokens else "model_context_window_exceeded"
        else:
            reason = "tool_use" if self._called else "stop_sequence" if self._last.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": self._last.stop_string if reason == "stop_sequence" else None}

    def _usage(self, usage: Usage) -> dict[str, int]:
        """The three counts of input add up to the prompt."""
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": min(usage.generated_tokens, self._max_tokens),
        }


def _tool_use(call: ToolCall) -> Block:
    return {"type": "tool_use", "id": new_call_id(), "name": call.name, "input": json.loads(call.arguments)}
