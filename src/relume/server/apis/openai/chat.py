"""/v1/chat/completions."""

from itertools import islice
from typing import Any

from relume.answers.reader import Reader
from relume.answers.tools import Tool, ToolCall, ToolUse
from relume.server.apis.openai.choices import ChoicesWriter, ObjectNames, token_text
from relume.server.apis.openai.messages import check_ending, read_chat, unheeded_details
from relume.server.apis.openai.options import answer_schema, begin, read_sampling
from relume.server.apis.openai.schemas import ChatRequest, NamedChoice
from relume.server.chat import (
    ChatTask,
    choose_tools,
    new_call_id,
    prepare_chat,
    read_output,
    template_of,
    template_variables,
)
from relume.server.errors import ApiError
from relume.server.generation import Generation, finite
from relume.server.preparation import Preparation
from relume.server.sampling import asked_top_logprobs
from relume.text.tokenizer import Tokenizer
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationFinishReason as Reason

_NAMES = ObjectNames(id_prefix="chatcmpl", whole="chat.completion", chunk="chat.completion.chunk")


def chat_generation(body: ChatRequest, preparation: Preparation) -> Generation:
    sampling, use, schema = (
        read_sampling(body, _max_tokens(body), asked_top_logprobs(body.logprobs, body.top_logprobs)),
        _tool_use(body),
        answer_schema(body),
    )
    check_ending(body)
    ignored = preparation.exchange.ignored
    ignored += unheeded_details(body.messages)
    model = begin(body, preparation)
    tokenizer = model.core.tokenizer
    template = template_of(model, bool(use.tools))
    variables = template_variables(
        template, body.chat_template_kwargs, body.reasoning_effort, "reasoning_effort", ignored
    )
    chat = read_chat(body.messages, body.tools if use.tools else [], variables)
    task = ChatTask(chat, sampling, use, schema, body.grammar, body.continue_final_message, body.add_generation_prompt)
    prepared = prepare_chat(model, task, preparation)

    stop_ids = set() if body.ignore_eos else prepared.config.stop_token_ids
    choices = [ChatChoice(tokenizer, prepared.reader(), sampling.top_logprobs, stop_ids) for _ in range(body.n)]
    return prepared.generation(ChoicesWriter(model.card.name, body, _NAMES, choices))


def _max_tokens(body: ChatRequest) -> int | None:
    if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
        raise ApiError("max_tokens and max_completion_tokens differ; give one", param="max_tokens")
    return body.max_tokens or body.max_completion_tokens


def _tool_use(body: ChatRequest) -> ToolUse:
    tools = [Tool(each.function.name, each.function.parameters, each.function.strict) for each in body.tools]
    if isinstance(choice := body.tool_choice, NamedChoice):
        return choose_tools(tools, "required", choice.function.name)
    return choose_tools(tools, choice, parallel=body.parallel_tool_calls)


class ChatChoice:
    def __init__(self, tokenizer: Tokenizer, reader: Reader, top: int | None, stop_ids: set[int]) -> None:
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
        parts = read_output(self._reader, output)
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


def _tool_call(call: ToolCall) -> dict[str, Any]:
    return {"id": new_call_id(), "type": "function", "function": call._asdict()}
