"""The bodies of OpenAI's requests."""

# ruff: noqa: RUF012 - Pydantic copies a default for each instance

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, Tag, WrapValidator, model_validator

from relume.server import limits
from relume.server.apis.openai import lacking
from relume.server.bodies import LIST, OBJECT, STRING, Body, fail_fast, json_type, one_of
from relume.server.fields import (
    NO_LIMIT,
    AnswerLimit,
    Count,
    Effort,
    FunctionName,
    MinP,
    Penalty,
    RepetitionPenalty,
    Seed,
    Stop,
    Stops,
    Temperature,
    Text,
    TokenCount,
    TokenIds,
    TokenLimit,
    TopK,
    TopLogprobs,
    TopP,
)


def _biases_by_token(value: Any) -> Any:
    """llama.cpp's clients may send pairs of a token and its bias, with false for the lowest."""
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        if not all(isinstance(token, int) for token, _ in value):
            raise ValueError("Input should name tokens by their ids")
        return {str(token): -100 if bias is False else bias for token, bias in value}
    return value


def _prompt_form(value: Any) -> str:
    is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
    return "<batch>" if is_batch else json_type(value)


OnePrompt = Annotated[Text | TokenIds, one_of("a string or a list of token ids")]
Batch = Annotated[list[OnePrompt], Field(max_length=limits.SEQUENCES, fail_fast=True), Tag("<batch>")]
Inputs = Annotated[list[OnePrompt], Field(max_length=limits.POOLED_INPUTS, fail_fast=True), Tag("<batch>")]
Biases = dict[Annotated[str, Field(pattern="^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]]


class StreamOptions(Body):
    _harmless = frozenset({"include_obfuscation"})
    include_usage: bool = False


class JsonSchema(Body):
    _harmless = frozenset({"name", "description", "strict"})  # a schema is always enforced
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")  # llama.cpp's, beside "json_object"


class GenerationRequest(Body):
    """What all routes that generate take."""

    _harmless = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    )
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=limits.SAMPLES)] = Field(1, validation_alias=AliasChoices("n", "n_cmpl"))
    seed: Seed | None = None
    stop: Annotated[Annotated[Stop, STRING] | Stops, one_of("a string or a list of strings")] = []
    temperature: Temperature | None = None
    top_p: TopP | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[Biases, WrapValidator(fail_fast), BeforeValidator(_biases_by_token)] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    # Beyond OpenAI's API, as other servers spell them.
    top_k: TopK | None = None
    min_p: MinP | None = None
    repetition_penalty: RepetitionPenalty | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    repeat_last_n: TokenLimit = NO_LIMIT
    min_tokens: TokenCount = 0
    ignore_eos: bool = False
    grammar: Annotated[str, Field(max_length=limits.SCHEMA_CHARACTERS)] = ""
    json_schema: dict[str, Any] | None = None
    cache_prompt: bool = True


class CompletionRequest(GenerationRequest):
    most_values = limits.BODY_VALUES_WITH_TOKENS
    _lacking = lacking.IN_COMPLETIONS
    prompt: Annotated[Text | TokenIds | Batch, one_of("a string, token ids, or a list of either", _prompt_form)]
    max_tokens: TokenLimit = Field(
        16, validation_alias=AliasChoices("max_tokens", "n_predict", "max_completion_tokens")
    )
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: int | None = None
    suffix: str = ""


class ExtraFile(Body):
    _harmless = frozenset({"time"})
    filename: str = "other"
    text: str


class InfillRequest(GenerationRequest):
    _harmless = GenerationRequest._harmless | {"id_slot", "t_max_prompt_ms"}
    _lacking = lacking.IN_INFILL
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[ExtraFile], Field(max_length=limits.MESSAGES, fail_fast=True)] = []
    prompt: str = ""  # the cursor's line, which follows the prefix
    n: Annotated[int, Field(ge=1, le=1)] = Field(1, validation_alias=AliasChoices("n", "n_cmpl"))
    n_predict: TokenLimit = Field(NO_LIMIT, validation_alias=AliasChoices("n_predict", "max_tokens"))
    n_indent: TokenCount = 0
    t_max_predict_ms: TokenLimit = NO_LIMIT
    samplers: Annotated[list[Literal["top_k", "top_p", "min_p", "temperature", "infill"]], Field(fail_fast=True)] = []
    response_fields: Annotated[list[str], Field(max_length=64, fail_fast=True)] = []


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class Part(Body):
    _harmless = frozenset({"id", "annotations", "cache_control", "prompt_cache_breakpoint"})
    type: Literal["text", "refusal", "image_url"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | None = None


class CalledFunction(Body):
    _harmless = frozenset({"parsed_arguments"})
    name: str
    arguments: Annotated[Text | Annotated[dict[str, Any], OBJECT], one_of("a string or an object")] = ""


class PastCall(Body):
    _harmless = frozenset({"index"})
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


Parts = Annotated[list[Part], Field(fail_fast=True), LIST]


class ChatMessage(Body):
    # Clients send whole answers back.
    _harmless = frozenset({"annotations", "parsed", "provider_specific_fields", "cache_control"})
    _lacking = lacking.IN_MESSAGES
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Text | Parts, one_of("a string or a list of parts")] = ""
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Annotated[list[PastCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None


class Function(Body):
    _lacking = lacking.IN_FUNCTIONS
    name: FunctionName
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class ToolDefinition(Body):
    _harmless = frozenset({"cache_control"})
    type: Literal["function"]
    function: Function


class Named(Body):
    name: str


class NamedChoice(Body):
    type: Literal["function"]
    function: Named


Messages = Annotated[list[ChatMessage], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]
Tools = Annotated[list[ToolDefinition], Field(max_length=limits.TOOLS, fail_fast=True)]
ToolMode = Annotated[Literal["none", "auto", "required"], STRING]


class ChatEnding(Body):
    """How a chat's prompt ends, as vLLM spells it."""

    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatRequest(GenerationRequest, ChatEnding):
    _lacking = lacking.IN_CHATS
    messages: Messages
    max_tokens: AnswerLimit | None = Field(None, validation_alias=AliasChoices("max_tokens", "n_predict"))
    max_completion_tokens: AnswerLimit | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Tools = []
    tool_choice: Annotated[ToolMode | Annotated[NamedChoice, OBJECT], one_of("a string or an object")] = "auto"
    parallel_tool_calls: bool = True
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] = ["text"]
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}


class EmbeddingRequest(Body):
    most_values = limits.BODY_VALUES_WITH_TOKENS
    _harmless = frozenset({"user"})
    _lacking = lacking.IN_EMBEDDINGS
    model: str = ""
    input: Annotated[Text | TokenIds | Inputs, one_of("a string, token ids, or a list of either", _prompt_form)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    input_type: Literal["query", "document", "passage"] | None = None
    truncate: bool | None = Field(None, validation_alias=AliasChoices("truncate", "truncation"))


class Document(Body):
    _lacking = lacking.IN_DOCUMENTS
    text: str

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"text": value} if isinstance(value, str) else value

    def _check_names(self, given: dict[str, Any] | str, place: str, unknown: dict[str, None]) -> None:
        if isinstance(given, dict):
            super()._check_names(given, place, unknown)


class RerankRequest(Body):
    """Jina's, and both versions of Cohere's."""

    _harmless = frozenset({"user"})
    _lacking = lacking.IN_RERANK
    model: str = ""
    query: str
    documents: Annotated[list[Document], Field(max_length=limits.POOLED_INPUTS, fail_fast=True)]
    top_n: Count | None = Field(None, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool | None = None
    max_tokens_per_doc: Count | None = None
    truncate: bool | None = Field(None, validation_alias=AliasChoices("truncate", "truncation"))


class TokenizeRequest(ChatEnding):
    _lacking = lacking.IN_TOKENIZE
    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    tools: Tools = []
    chat_template_kwargs: dict[str, Any] = {}


class DetokenizeRequest(Body):
    most_values = limits.BODY_VALUES_WITH_TOKENS
    _lacking = {"skip_special_tokens": (False,)}
    model: str = ""
    tokens: Annotated[list[TokenCount], Field(max_length=limits.TEXT_CHARACTERS, fail_fast=True)]
