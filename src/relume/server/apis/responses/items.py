"""The items of a conversation, as a request's `input` has them. A response's `output` can be sent back as it is."""

# ruff: noqa: RUF012 - Pydantic copies a default for each instance

from typing import Annotated, Any, Literal

from pydantic import Field, Tag

from relume.server import limits
from relume.server.bodies import LIST, Body, one_of, type_of
from relume.server.fields import Text

Id = Annotated[str, Field(max_length=256)]


class TextPart(Body):
    _harmless = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class RefusalPart(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class PicturePart(Body):
    _harmless = frozenset({"prompt_cache_breakpoint"})
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


def _part_form(value: Any) -> str:
    return "<text>" if (form := type_of(value)) in ("<input_text>", "<output_text>") else form


Part = Annotated[
    Annotated[TextPart, Tag("<text>")]
    | Annotated[RefusalPart, Tag("<refusal>")]
    | Annotated[PicturePart, Tag("<input_image>")],
    one_of("a part of type input_text, output_text, refusal or input_image", _part_form),
]
Content = Annotated[Text | Annotated[list[Part], Field(fail_fast=True), LIST], one_of("a string or a list of parts")]


class _Item(Body):
    _harmless = frozenset({"id", "status", "phase", "parsed_arguments", "internal_chat_message_metadata_passthrough"})


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Annotated[list[TextPart], Field(fail_fast=True)] = []
    summary: Annotated[list[TextPart], Field(fail_fast=True)] = []


class CallItem(_Item):
    call_id: Id
    name: str
    namespace: str = ""


class FunctionCallItem(CallItem):
    type: Literal["function_call"]
    arguments: str


class CustomCallItem(CallItem):
    type: Literal["custom_tool_call"]
    input: str


class ResultItem(_Item):
    _harmless = _Item._harmless | {"name", "namespace"}  # its call has them
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Id
    output: Content


class ItemReference(Body):
    type: Literal["item_reference"] = "item_reference"
    id: Id


def _item_form(value: Any) -> str:
    """A message and a reference need not say what they are."""
    if isinstance(value, dict) and value.get("type") is None:
        return "<item_reference>" if "id" in value and "role" not in value else "<message>"
    return "<function_call_output>" if (form := type_of(value)) == "<custom_tool_call_output>" else form


Item = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")]
    | Annotated[FunctionCallItem, Tag("<function_call>")]
    | Annotated[CustomCallItem, Tag("<custom_tool_call>")]
    | Annotated[ResultItem, Tag("<function_call_output>")]
    | Annotated[ItemReference, Tag("<item_reference>")],
    one_of("a message, reasoning, an item_reference, or a function's or custom tool's call or output", _item_form),
]
Items = Annotated[list[Item], Field(max_length=limits.MESSAGES, fail_fast=True), LIST]
