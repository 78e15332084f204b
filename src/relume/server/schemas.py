"""The bodies of requests. No type is coerced, and null means "not given"."""

from codecs import BOM_UTF8
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from relume.server import limits
from relume.server.errors import ApiError
from relume.types.settings import brief

TokenIds = Annotated[list[int], Field(max_length=limits.TEXT_CHARACTERS, fail_fast=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
TokenCount = Annotated[int, Field(ge=0, lt=2**63)]
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    _harmless: ClassVar[frozenset[str]] = frozenset()  # fields that cannot change an answer

    @model_validator(mode="before")
    @classmethod
    def _given(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: item for name, item in value.items() if item is not None and name not in cls._harmless}

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            value = from_json(data.removeprefix(BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            half = "surrogate" in str(error) or "end of hex escape" in str(error)
            cause = "holds half of a character (a lone surrogate)" if half else "is not valid JSON in UTF-8"
            raise ApiError(f"the body {cause}: {error}", code="invalid_json") from None
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise _explain(error, value) from None


def _explain(error: ValidationError, body: Any) -> ApiError:
    """Of a union's failures, the one that got furthest says most."""
    problems = [(_path(each["loc"], body, each["type"] == "missing"), each) for each in error.errors()]
    path, problem = max(problems, key=lambda item: (len(item[0]), not item[1]["type"].endswith("_type")))
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in path).removeprefix(".")
    if problem["type"] == "extra_forbidden":
        return ApiError(f"{param} is not supported; leave it out", param=param, code="unsupported_parameter")
    if problem["type"] == "missing":
        return ApiError(f"{param} is missing", param=param, code="missing_required_parameter")
    rule = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    return ApiError(
        f"{param or 'the body'}: {rule}; got {brief(problem['input'])}", 400, param or None, "invalid_value"
    )


def _path(location: tuple[int | str, ...], value: Any, missing: bool) -> list[int | str]:
    """The steps that lead through the body; the others name a union's members."""
    path: list[int | str] = []
    for step in location[:-1] if missing else location:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]  # type: ignore[index]
    return [*path, location[-1]] if missing else path


class StreamOptions(Body):
    _harmless = frozenset({"include_obfuscation"})
    include_usage: bool = False


class Schema(Body):
    _harmless = frozenset({"name", "description", "strict"})  # a schema is always enforced
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class Generation(Body):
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


class CompletionRequest(Generation):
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
    arguments: str


class PastCall(Body):
    _harmless = frozenset({"index"})
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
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


class Tool(Body):
    _harmless = frozenset({"cache_control"})
    type: Literal["function"]
    function: Function


class Named(Body):
    name: str


class NamedChoice(Body):
    type: Literal["function"]
    function: Named


Messages = Annotated[list[Message], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]
Tools = Annotated[list[Tool], Field(max_length=limits.TOOLS, fail_fast=True)]


class ChatRequest(Generation):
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
