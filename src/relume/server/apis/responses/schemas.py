"""The body of a request for a response."""

# ruff: noqa: RUF012 - Pydantic copies a default for each instance

from typing import Annotated, Any, Literal

from pydantic import Field, Tag, WrapValidator

from relume.server import limits
from relume.server.apis.responses.items import Id, Items
from relume.server.bodies import OBJECT, STRING, Body, fail_fast, one_of, type_of
from relume.server.fields import (
    AnswerLimit,
    Effort,
    FunctionName,
    MinP,
    Penalty,
    RepetitionPenalty,
    Seed,
    Temperature,
    Text,
    TopK,
    TopP,
)
from relume.server.unknown_fields import NAME_CHARACTERS

OWN_TOOL_TYPES = ("function", "custom", "namespace")
Word = Annotated[str, Field(max_length=NAME_CHARACTERS)]


class FunctionTool(Body):
    _lacking = {"input_schema": ({},)}
    type: Literal["function"]
    name: FunctionName
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Body):
    """It takes one free text."""

    type: Literal["custom"]
    name: FunctionName
    description: str = ""
    format: InputFormat = InputFormat(type="text")


_Callable = Annotated[FunctionTool, Tag("<function>")] | Annotated[CustomTool, Tag("<custom>")]


class Namespace(Body):
    type: Literal["namespace"]
    name: FunctionName
    description: str = ""
    tools: Annotated[
        list[Annotated[_Callable, one_of("a tool of type function or custom", type_of)]],
        Field(max_length=limits.TOOLS, fail_fast=True),
    ]


class BuiltInTool(Body):
    """One that OpenAI runs, or has trained its models for, such as web_search."""

    type: Word

    def _check_names(self, given: dict[str, Any], place: str, unknown: dict[str, None]) -> None:
        """The whole tool is passed over, so its fields need no naming."""


def _tool_form(value: Any) -> str:
    return form if (form := type_of(value))[1:-1] in OWN_TOOL_TYPES else "<built in>"


ToolDefinition = Annotated[
    _Callable | Annotated[Namespace, Tag("<namespace>")] | Annotated[BuiltInTool, Tag("<built in>")],
    one_of("a tool", _tool_form),
]


class ToolName(Body):
    type: Word
    name: str = ""
    namespace: str = ""


class ToolChoice(ToolName):
    """One tool, or with the type "allowed_tools" several."""

    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ToolName], Field(max_length=limits.TOOLS, fail_fast=True)] = []


class TextFormat(Body):
    _harmless = frozenset({"description", "strict"})  # a schema is always enforced
    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    definition: dict[str, Any] | None = Field(default=None, alias="schema")


class TextOptions(Body):
    format: TextFormat = TextFormat(type="text")


class Reasoning(Body):
    effort: Effort | None = None


class ResponseRequest(Body):
    _harmless = frozenset(
        {"user", "service_tier", "safety_identifier", "client_metadata", "stream_options"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    )
    _lacking = {
        **dict.fromkeys(("background", "top_logprobs", "logprobs"), (0,)),
        **dict.fromkeys(("conversation", "prompt", "moderation"), ()),
        # Those of chat completions.
        **dict.fromkeys(("messages", "max_tokens", "max_completion_tokens", "response_format", "reasoning_effort"), ()),
        **dict.fromkeys(("stop", "logit_bias", "grammar"), ("", [], {})),
        "n": (1,),
    }
    model: str = ""
    input: Annotated[Text | Items, one_of("a string or a list of items")] = []
    instructions: str | None = None
    previous_response_id: Id | None = None
    store: bool = True
    stream: bool = False
    tools: Annotated[list[ToolDefinition], Field(max_length=limits.TOOLS, fail_fast=True)] = []
    tool_choice: Annotated[
        Annotated[Literal["none", "auto", "required"], STRING] | Annotated[ToolChoice, OBJECT],
        one_of("a string or an object"),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[Word], Field(max_length=64, fail_fast=True)] = []
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Annotated[
        dict[Word, Annotated[str, Field(max_length=512)]], WrapValidator(fail_fast), Field(max_length=16)
    ] = {}
    max_output_tokens: AnswerLimit | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    # Beyond OpenAI's API, as in chat completions.
    seed: Seed | None = None
    top_k: TopK | None = None
    min_p: MinP | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    chat_template_kwargs: dict[str, Any] = {}
