"""/v1/messages and /v1/messages/count_tokens."""

from relume.answers.tools import Schema
from relume.server.apis.anthropic.errors import NO_THREADS, OVERFLOW
from relume.server.apis.anthropic.history import read_messages
from relume.server.apis.anthropic.schemas import CountRequest, MessagesRequest
from relume.server.apis.anthropic.thinking import thinking_variables
from relume.server.apis.anthropic.tools import shown_tools, tool_use
from relume.server.apis.anthropic.writer import MessageWriter
from relume.server.chat import ChatTask, encode_chat, prepare_chat
from relume.server.errors import ApiError
from relume.server.generation import Generation
from relume.server.limits import check_schema_size, json_length
from relume.server.preparation import Preparation
from relume.server.sampling import Sampling
from relume.server.served import ServedModel
from relume.types.chat_history import ChatHistory

_ALWAYS_COUNTED_CHARACTERS = 2**18


def message_generation(body: MessagesRequest, preparation: Preparation) -> Generation:
    preparation.exchange.streaming = body.stream
    max_tokens = body.max_tokens or 1  # 0 asks only for the prompt to be cached, and the writer drops that token
    sampling = Sampling(body.temperature, body.top_p, body.top_k, max_tokens=max_tokens, stop=body.stop_sequences)
    model, task = _read_task(body, sampling, preparation)
    try:
        prepared = prepare_chat(model, task, preparation)
    except ApiError as error:
        if error.code != OVERFLOW or _is_far_too_long(task, model):
            raise
        # The core stops counting early, but Claude Code reads from these words how much it has to drop.
        message = f"{_count(model, task, preparation)} tokens > {model.core.context_length} maximum"
        raise ApiError(message, code=OVERFLOW) from None
    return prepared.generation(MessageWriter(model.card.name, body, prepared.reader()))


def count_tokens(body: CountRequest, preparation: Preparation) -> dict[str, int]:
    return {"input_tokens": _count(*_read_task(body, Sampling(), preparation), preparation)}


def _count(model: ServedModel, task: ChatTask, preparation: Preparation) -> int:
    continues = task.continue_final_message
    return len(encode_chat(model, task.chat, preparation, must_fit=False, continue_final_message=continues).tokens)


def _is_far_too_long(task: ChatTask, model: ServedModel) -> bool:
    """Whether counting its tokens would cost much more than a prompt that fits."""
    most = max(_ALWAYS_COUNTED_CHARACTERS, 8 * model.core.context_length)
    return json_length([task.chat.get_messages(), task.chat.get_tools()], most) > most


def _read_task(body: CountRequest, sampling: Sampling, preparation: Preparation) -> tuple[ServedModel, ChatTask]:
    if body.thread is not None:
        raise ApiError("thread is not supported; send the whole chat each time", param="thread", code=NO_THREADS)
    ignored = preparation.exchange.ignored
    use, schema, messages = tool_use(body, ignored), _answer_schema(body), read_messages(body)
    model = preparation.model(body.model)
    chat = ChatHistory(messages)
    chat.set_tools(shown_tools(body) if use.tools else [])
    chat.set_extra_context(thinking_variables(body, model.card, ignored))
    is_prefilled = bool(messages) and messages[-1]["role"] == "assistant"
    return model, ChatTask(chat, sampling, use, schema, continue_final_message=is_prefilled)


def _answer_schema(body: CountRequest) -> Schema | None:
    if body.output_config.format and body.output_format:
        raise ApiError("give only one of output_config.format and output_format", param="output_format")
    if not (asked := body.output_config.format or body.output_format):
        return None
    check_schema_size(asked.definition, "output_config.format")
    return asked.definition
