"""The bodies of OpenAI's requests."""

# ruff: noqa: RUF012 - Pydantic copies a default for each instance

from typing import Annotated, Any, Literal

from pydantic import Field

from relume.server import limits
from relume.server.bodies import Body

TokenIds = Annotated[list[int], Field(max_length=limits.TEXT_CHARACTERS, fail_fast=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
TokenCount = Annotated[int, Field(ge=0, lt=2**63)]
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class StreamOptions(Body):
    _harmless = frozenset({"include_obfuscation"})
    include_usage: bool = False


class JsonSchema(Body):
    _harmless = frozenset({"name", "description", "strict"})  # a schema is always enforced
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationRequest(Body):
    """What both routes take."""

    _harmless = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    )
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=limits.SAMPLES)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=limits.STOP_STRINGS)] = []
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    # Beyond OpenAI's API, as other servers spell them.
    top_k: Annotated[int, Field(ge=-1, lt=2**63)] | None = None
    min_p: Annotated[float, Field(ge=0, lt=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    min_tokens: TokenCount = 0
    ignore_eos: bool = False


class CompletionRequest(GenerationRequest):
    prompt: str | TokenIds | Annotated[list[str | TokenIds], Field(fail_fast=True)]
    max_tokens: TokenCount = 16
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "high"] = "auto"


class Part(Body):
    _harmless = frozenset({"id", "annotations", "cache_control", "prompt_cache_breakpoint"})
    type: Literal["text", "refusal", "image_url"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | None = None


class CalledFunction(Body):
    _harmless = frozenset({"parsed_arguments"})
    name: str
    arguments: str | dict[str, Any]


class PastCall(Body):
    _harmless = frozenset({"index"})
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Body):
    # Clients send whole answers back.
    _harmless = frozenset({"annotations", "parsed", "provider_specific_fields", "cache_control"})
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], Field(fail_fast=True)] = ""
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[PastCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None


class Function(Body):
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


class ChatRequest(GenerationRequest):
    messages: Messages
    max_tokens: Annotated[TokenCount, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[TokenCount, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = ["text"]
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


class TokenizeRequest(Body):
    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    tools: Tools = []
    chat_template_kwargs: dict[str, Any] = {}


class DetokenizeRequest(Body):
    model: str = ""
    tokens: Annotated[list[TokenCount], Field(max_length=limits.TEXT_CHARACTERS, fail_fast=True)]
