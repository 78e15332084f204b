"""/v1/chat/completions."""

import secrets
import string
from itertools import islice
from typing import Any

from relume.runtime.core import Core
from relume.server.conversation import encode_conversation
from relume.server.dialect import Dialect
from relume.server.errors import ApiError
from relume.server.grammars import ToolUse, answer_schema, chat_grammar
from relume.server.reader import AnswerReader
from relume.server.schemas import ChatRequest, NamedChoice
from relume.server.task import Task, check_prompt, finite, make_config, stop_tokens, token_text
from relume.server.tools import Call
from relume.text.incremental import IncrementalDecoder
from relume.text.tokenizer import Tokenizer
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationFinishReason as Reason


def chat_task(core: Core, dialect: Dialect, data: bytes) -> Task:
    body = ChatRequest.read(data)
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs set to true", param="top_logprobs")
    budgets = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(budgets) > 1:
        raise ApiError("max_tokens and max_completion_tokens differ; give one", param="max_tokens")
    max_tokens = body.max_tokens or body.max_completion_tokens or core.context_length
    top_logprobs = body.top_logprobs if body.logprobs else None
    tools, schema = _tool_use(body), answer_schema(body.response_format)
    offered = [] if body.tool_choice == "none" else body.tools
    prompt = encode_conversation(core, dialect, body.messages, offered, _template_variables(core, body))
    check_prompt(core, prompt.tokens, "messages")
    config = make_config(core, body, max_tokens, top_logprobs, chat_grammar(dialect, prompt.tokens, schema, tools))
    names, (thinking, _) = {function.name for function in tools.functions}, dialect.thinking_after(prompt.tokens)
    shown = [token for marker, token in dialect.marker_ids.items() if names or "think" in marker]
    stop_ids = set() if body.ignore_eos else config.stop_token_ids
    return Task(
        body,
        [prompt],
        config,
        IncrementalDecoder(core.tokenizer, shown=shown + stop_tokens(core.tokenizer, body)),
        lambda _: ChatChoice(
            core.tokenizer, AnswerReader(dialect.tool_format, names, thinking), top_logprobs, stop_ids
        ),
        id_prefix="chatcmpl",
        whole_object="chat.completion",
        chunk_object="chat.completion.chunk",
    )


def _tool_use(body: ChatRequest) -> ToolUse:
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise ApiError("two tools have the same name; rename one", param="tools")
    if isinstance(choice, NamedChoice):
        if not (named := [function for function in functions if function.name == choice.function.name]):
            raise ApiError("tool_choice names a function that is not in tools", param="tool_choice")
        return ToolUse(named, required=True, parallel=False)
    if choice == "required" and not functions:
        raise ApiError('tool_choice "required" needs tools', param="tool_choice")
    return ToolUse([] if choice == "none" else functions, choice == "required", body.parallel_tool_calls)


def _template_variables(core: Core, body: ChatRequest) -> dict[str, Any]:
    template = core.tokenizer.chat_template
    if body.reasoning_effort is None:
        return body.chat_template_kwargs
    if "reasoning_effort" in template:
        return body.chat_template_kwargs | {"reasoning_effort": body.reasoning_effort}
    if body.reasoning_effort == "none" and ("enable_thinking" in template or "think>" not in template):
        return body.chat_template_kwargs | {"enable_thinking": False}
    message = "this model's template has no such reasoning_effort; leave it out"
    raise ApiError(message, param="reasoning_effort", code="unsupported_parameter")


class ChatChoice:
    def __init__(self, tokenizer: Tokenizer, reader: AnswerReader, top: int | None, stop_ids: set[int]) -> None:
        self._tokenizer, self._reader, self._top, self._stop_ids = tokenizer, reader, top, stop_ids
        self._begun, self._calls = False, 0

    def pieces(self, output: GenerationOutput) -> list[dict[str, Any]]:
        """The role has a chunk to itself: OpenAI's client counts twice the log-probabilities that come with it."""
        pieces = [] if self._begun else [self._piece({"role": "assistant", "content": ""}, GenerationOutput())]
        self._begun, first_call = True, self._calls
        delta = self._read(output)
        for index, call in enumerate(delta.get("tool_calls", ()), first_call):
            call["index"] = index
        piece = self._piece(delta, output)
        return [*pieces, piece] if any(piece.values()) else pieces

    def whole(self, output: GenerationOutput) -> dict[str, Any]:
        parts = self._read(output)
        message = {"role": "assistant", "content": None if self._calls else "", "refusal": None} | parts
        return {"message": message, "logprobs": self._logprobs(output), "finish_reason": self._finish_reason(output)}

    def _piece(self, delta: dict[str, Any], output: GenerationOutput) -> dict[str, Any]:
        return {"delta": delta, "logprobs": self._logprobs(output), "finish_reason": self._finish_reason(output)}

    def _read(self, output: GenerationOutput) -> dict[str, Any]:
        parts = self._reader.read(output.text, final=bool(output.finish_reason))
        self._calls += len(parts.calls)
        calls = [_tool_call(call) for call in parts.calls]
        fields = {"reasoning_content": parts.reasoning, "content": parts.content, "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}

    def _finish_reason(self, output: GenerationOutput) -> str | None:
        if output.finish_reason == Reason.STOP and self._calls:
            return "tool_calls"
        return output.finish_reason.name.lower() if output.finish_reason else None

    def _logprobs(self, output: GenerationOutput) -> dict[str, Any] | None:
        if self._top is None:
            return None
        rows = zip(output.generated_ids, output.generated_log_probs, output.top_log_probs, strict=True)
        content = [
            self._token(token, log_prob)
            | {"top_logprobs": [self._token(*item) for item in islice(top.items(), self._top)]}
            for token, log_prob, top in rows
            if token not in self._stop_ids
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, log_prob: float) -> dict[str, Any]:
        data = self._tokenizer.token_bytes(token)
        return {"token": token_text(data), "logprob": finite(log_prob), "bytes": list(data)}


def _tool_call(call: Call) -> dict[str, Any]:
    # Mistral's templates take back only ids of nine letters and digits.
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return {"id": call_id, "type": "function", "function": call._asdict()}
