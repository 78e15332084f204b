"""POST /v1/responses."""

from functools import partial

from pydantic_core import to_json

from relume.answers.tools import Schema
from relume.server import limits
from relume.server.apis.responses.conversation import gather
from relume.server.apis.responses.messages import read_messages
from relume.server.apis.responses.output import Json
from relume.server.apis.responses.schemas import BuiltInTool, ResponseRequest, TextFormat
from relume.server.apis.responses.store import ResponseStore, StoredResponse
from relume.server.apis.responses.tools import Toolbox
from relume.server.apis.responses.writer import Writer
from relume.server.chat import ChatTask, prepare_chat, template_of, template_variables
from relume.server.errors import ApiError
from relume.server.generation import Generation
from relume.server.preparation import Preparation
from relume.server.sampling import SAMPLER_FIELDS, Sampling
from relume.types.chat_history import ChatHistory

_REPEATED = {"instructions", "previous_response_id", "store", "metadata", "reasoning", "parallel_tool_calls"}
_REPEATED |= {"max_output_tokens", "temperature", "top_p"}


def response_generation(store: ResponseStore, body: ResponseRequest, preparation: Preparation) -> Generation:
    ignored = preparation.exchange.ignored
    ignored += _unheeded(body)
    toolbox, schema = Toolbox(body, ignored), _answer_schema(body.text.format)
    conversation = gather(body, store, preparation)
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    if not (chat := ChatHistory(system + read_messages(conversation.items, ignored))):
        raise ApiError("input is missing or empty", param="input", code="missing_required_parameter")

    preparation.exchange.streaming = body.stream
    model = preparation.model(body.model)
    template = template_of(model, bool(toolbox.shown))
    variables = template_variables(
        template, body.chat_template_kwargs, body.reasoning.effort, "reasoning.effort", ignored
    )
    chat.set_tools(toolbox.shown)
    chat.set_extra_context(variables)
    sampler = {name: getattr(body, name) for name in SAMPLER_FIELDS}
    sampling = Sampling(**sampler, seed=body.seed, max_tokens=body.max_output_tokens)
    try:
        prepared = prepare_chat(model, ChatTask(chat, sampling, toolbox.use, schema), preparation)
    except ApiError as error:
        error.param = "input" if error.param == "messages" else error.param
        raise

    settings = _settings(body, model.card.name)
    keep = partial(_keep, store, body.previous_response_id, to_json(settings), conversation.new) if body.store else None
    return prepared.generation(Writer(prepared, toolbox, settings, keep))


def _unheeded(body: ResponseRequest) -> list[str]:
    """A thought is in the clear, and a conversation that does not fit is refused."""
    if "message.output_text.logprobs" in body.include:
        message = "a response has no log-probabilities; /v1/chat/completions gives them"
        raise ApiError(message, param="include", code="unsupported_parameter")
    return ["include"] * bool(body.include) + ["truncation"] * (body.truncation == "auto")


def _answer_schema(asked: TextFormat) -> Schema | None:
    if (asked.type == "json_schema") != (asked.definition is not None):
        raise ApiError('text.format needs both type "json_schema" and schema', param="text.format")
    limits.check_schema_size(asked.definition, "text.format")
    return {"type": "object"} if asked.type == "json_object" else asked.definition


def _settings(body: ResponseRequest, model: str) -> Json:
    """Those that are in effect."""
    choice, form = body.tool_choice, body.text.format
    tools = [tool.model_dump(exclude_unset=True) for tool in body.tools if not isinstance(tool, BuiltInTool)]
    limits.check_schema_size(tools, "tools")  # also those that the model is not shown
    return body.model_dump(include=_REPEATED) | {
        "model": model,
        "tools": tools,
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
        "text": {"format": {"type": form.type} if form.definition is None else form.model_dump(by_alias=True)},
        "truncation": "disabled",
    }


def _keep(
    store: ResponseStore,
    previous_id: str | None,
    settings: bytes,
    given: tuple[bytes, ...],
    outcome: Json,
    output: list[Json],
) -> None:
    items = {item["id"]: to_json(item) for item in output}
    store.add(StoredResponse(outcome["id"], previous_id, settings, given, items, to_json(outcome)))
