"""The bodies of Ollama's requests."""

# ruff: noqa: RUF012 - Pydantic copies a default for each instance

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, Tag, model_validator

from relume.server import limits
from relume.server.bodies import LIST, OBJECT, STRING, Body, json_type, one_of
from relume.server.fields import (
    NO_LIMIT,
    FunctionName,
    MinP,
    Penalty,
    RepetitionPenalty,
    Seed,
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

_FILL_CONTEXT = -2
_LACKING: dict[str, tuple[Any, ...]] = {"_debug_render_only": (False,)}
_NUMBER = r"(\d+(\.\d*)?|\.\d+)"
_DURATION = re.compile(rf"[-+]?({_NUMBER}|({_NUMBER}(ns|us|µs|ms|s|m|h))+)")


def _answer_limit(count: int) -> int:
    """Ollama's -1 goes on past the context by dropping its beginning. Relume drops nothing, so it is as -2."""
    if count == 0 or count < _FILL_CONTEXT:
        raise ValueError("Input should be at least 1, or -1 or -2 for the rest of the context")
    return max(count, NO_LIMIT)


def _is_some_time(value: Any) -> bool:
    """Whether a model is to stay at all, which is all that Relume reads from a duration."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value != 0
    if isinstance(value, str) and len(value) <= 64 and _DURATION.fullmatch(value):
        return bool(re.search("[1-9]", value))
    raise ValueError('Input should be a number of seconds, or a duration like "5m"')


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Object = Annotated[dict[str, Any], OBJECT]
Texts = Annotated[list[str], Field(max_length=limits.POOLED_INPUTS, fail_fast=True), LIST]
Images = Annotated[list[str], Field(max_length=limits.PICTURES, fail_fast=True)]
Format = Annotated[Annotated[Literal["", "json"], STRING] | Object, one_of('"json" or a schema')]
Level = Annotated[Literal["low", "medium", "high", "max"], STRING]
Think = Annotated[Annotated[bool, Tag(json_type(True))] | Level, one_of("a boolean or a level")]
KeepAlive = Annotated[bool, BeforeValidator(_is_some_time, json_schema_input_type=float | str)]


class Options(Body):
    """Those for Ollama's loader, such as `num_gpu`, are unknown here, and so are named as ignored."""

    _lacking = {"mirostat": (0,), "typical_p": (1,), "tfs_z": (1,)}
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    min_p: MinP | None = None
    repeat_penalty: RepetitionPenalty | None = None
    repeat_last_n: TokenLimit = 64
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Seed | None = None
    stop: Stops = []
    num_predict: Annotated[int, Field(lt=2**63), AfterValidator(_answer_limit)] = NO_LIMIT
    num_ctx: TokenLimit | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_whole_numbers(cls, value: Any) -> Any:
        """Ollama reads every option as a float, so its clients may write 40.0 for a count."""
        if not isinstance(value, dict):
            return value
        return {name: int(v) if isinstance(v, float) and v.is_integer() else v for name, v in value.items()}


class AnswerRequest(Body):
    """What both routes take."""

    _lacking = _LACKING
    model: str = ""
    stream: bool = True
    format: Format = ""
    options: Options = Options()
    think: Think | None = None
    keep_alive: KeepAlive | None = None
    truncate: bool = False
    shift: bool = False
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0


class GenerateRequest(AnswerRequest):
    most_values = limits.BODY_VALUES_WITH_TOKENS
    _lacking = _LACKING | {"template": ("",), "width": (0,), "height": (0,), "steps": (0,)}
    prompt: str = ""
    system: str = ""
    suffix: str = ""
    raw: bool = False
    images: Images = []
    context: TokenIds = []


class CalledFunction(Body):
    _harmless = frozenset({"index"})
    name: str
    arguments: Annotated[Text | Object, one_of("an object or a string")] = {}


class PastCall(Body):
    _harmless = frozenset({"type"})
    id: str = ""
    function: CalledFunction


class ChatMessage(Body):
    role: Annotated[Literal["system", "developer", "user", "assistant", "tool"], BeforeValidator(_lower)]
    content: str = ""
    thinking: str = ""
    images: Images = []
    tool_calls: Annotated[list[PastCall], Field(max_length=limits.MESSAGES, fail_fast=True)] = []
    tool_name: str = Field("", validation_alias=AliasChoices("tool_name", "name"))
    tool_call_id: str = ""


class Function(Body):
    name: FunctionName
    description: str = ""
    parameters: dict[str, Any] = {}


class ToolDefinition(Body):
    type: Literal["function", ""] = "function"  # Go writes "" for a field that was not set
    function: Function


class ChatRequest(AnswerRequest):
    messages: Annotated[list[ChatMessage], Field(max_length=limits.MESSAGES, fail_fast=True)] = []
    tools: Annotated[list[ToolDefinition], Field(max_length=limits.TOOLS, fail_fast=True)] = []


class EmbeddingOptions(Body):
    """Those for Ollama's loader and for sampling are named as ignored."""


class EmbedRequest(Body):
    model: str = ""
    input: Annotated[Text | Texts, one_of("a string or a list of strings")] = ""
    truncate: bool | None = None
    dimensions: TokenCount = 0  # for all of them
    options: EmbeddingOptions = EmbeddingOptions()
    keep_alive: KeepAlive | None = None


class OlderEmbedRequest(Body):
    _lacking = {"input": (), "dimensions": (0,)}
    model: str = ""
    prompt: str = ""
    truncate: bool | None = None
    options: EmbeddingOptions = EmbeddingOptions()
    keep_alive: KeepAlive | None = None


class ShowRequest(Body):
    _harmless = frozenset({"system", "template", "options"})  # Ollama's Go client always sends these
    model: str = ""
    name: str = ""  # the older spelling, which that client sends empty
    verbose: bool = False
