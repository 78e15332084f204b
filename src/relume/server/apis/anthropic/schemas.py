"""The bodies of Anthropic's requests."""

# ruff: noqa: RUF012 - Pydantic copies a default for each instance

from typing import Annotated, Any, Literal

from pydantic import Field, Tag

from relume.server import limits
from relume.server.apis.anthropic.blocks import STRING_OR_BLOCKS, AssistantBlock, TextBlocks, UserBlock
from relume.server.bodies import LIST, Body, one_of, type_of
from relume.server.fields import Effort, FunctionName, Stops, Temperature, Text, TokenCount, TopK, TopP

SystemContent = Annotated[Text | Annotated[TextBlocks, LIST], STRING_OR_BLOCKS]


class UserMessage(Body):
    role: Literal["user"]
    content: Annotated[Text | Annotated[list[UserBlock], Field(fail_fast=True), LIST], STRING_OR_BLOCKS]


class AssistantMessage(Body):
    _lacking = {"tool_calls": ([],)}
    role: Literal["assistant"]
    content: Annotated[Text | Annotated[list[AssistantBlock], Field(fail_fast=True), LIST], STRING_OR_BLOCKS]


class SystemMessage(Body):
    role: Literal["system"]
    content: SystemContent = ""
    clear_at: Literal["never", "next_user_message"] = "never"


def _role_of(value: Any) -> str:
    return type_of({"type": value.get("role")} if isinstance(value, dict) else None)


AnyMessage = Annotated[
    Annotated[UserMessage, Tag("<user>")]
    | Annotated[AssistantMessage, Tag("<assistant>")]
    | Annotated[SystemMessage, Tag("<system>")],
    one_of("a message whose role is user, assistant or system", _role_of),
]


class ClientTool(Body):
    _harmless = frozenset({"cache_control", "eager_input_streaming"})
    type: Literal["custom"] = "custom"
    name: FunctionName
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool = False


class AnthropicTool(Body):
    """One that Anthropic's servers run, or whose schema only its models know. Its type ends in a date."""

    _harmless = frozenset({"cache_control"})
    type: Annotated[str, Field(pattern=r"^[a-z0-9_]{1,64}$")]
    name: str = ""


def _tool_kind(value: Any) -> str:
    """A tool in OpenAI's shape is a mistake, which must not be passed over."""
    return "<client>" if type_of(value) in ("<untyped>", "<custom>", "<function>") else "<anthropic>"


AnyTool = Annotated[
    Annotated[ClientTool, Tag("<client>")] | Annotated[AnthropicTool, Tag("<anthropic>")], one_of("a tool", _tool_kind)
]


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    _harmless = frozenset({"block_binding"})
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: TokenCount | None = None
    display: Annotated[str, Field(max_length=64)] = "summarized"

    @property
    def is_on(self) -> bool:
        return self.type != "disabled"


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountRequest(Body):
    """All that shapes the prompt."""

    _harmless = frozenset({"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"})
    # Anthropic's, and then those of other APIs.
    _lacking = {
        **dict.fromkeys(("mcp_servers", "container", "compaction", "resumption"), ([],)),
        **dict.fromkeys(("stop", "response_format", "seed", "min_p", "chat_template_kwargs"), ([], {})),
        **dict.fromkeys(("presence_penalty", "frequency_penalty"), (0,)),
        **dict.fromkeys(("n", "repetition_penalty", "repeat_penalty"), (1,)),
    }
    model: str = ""
    messages: Annotated[list[AnyMessage], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]
    system: SystemContent = ""
    tools: Annotated[list[AnyTool], Field(max_length=limits.TOOLS, fail_fast=True)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where older clients put it
    thread: dict[str, Any] | None = None  # refused, in a way of its own


class MessagesRequest(CountRequest):
    max_tokens: TokenCount
    stream: bool = False
    stop_sequences: Stops = []
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
