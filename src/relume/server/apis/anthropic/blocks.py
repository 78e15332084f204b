"""The content blocks that a request may hold."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Tag

from relume.server.bodies import LIST, Body, one_of, type_of
from relume.server.fields import Text


class Block(Body):
    _harmless = frozenset({"cache_control"})  # every prefix is cached


class TextBlock(Block):
    _harmless = frozenset({"cache_control", "citations", "parsed_output"})  # clients send whole answers back
    type: Literal["text"]
    text: str


def _inline(kind: Any) -> Any:
    if kind in ("url", "file"):
        raise ValueError('Input should be "base64", since this server opens no file and no address')
    return kind


class Base64Picture(Body):
    _harmless = frozenset({"media_type"})  # the bytes tell
    type: Annotated[Literal["base64"], BeforeValidator(_inline)]
    data: str


class ImageBlock(Block):
    type: Literal["image"]
    source: Base64Picture


_Text = Annotated[TextBlock, Tag("<text>")]
_Image = Annotated[ImageBlock, Tag("<image>")]
_TextOrImage = Annotated[_Text | _Image, one_of("a block of type text or image", type_of)]
STRING_OR_BLOCKS = one_of("a string or a list of blocks")
TextBlocks = Annotated[list[TextBlock], Field(fail_fast=True)]


class TextSource(Body):
    _harmless = frozenset({"media_type"})
    type: Literal["text"]
    data: str


class ContentSource(Body):
    type: Literal["content"]
    content: Annotated[Text | Annotated[list[_TextOrImage], Field(fail_fast=True), LIST], STRING_OR_BLOCKS]


class DocumentBlock(Block):
    _lacking = {"citations": ({}, {"enabled": False})}  # noqa: RUF012
    type: Literal["document"]
    source: Annotated[
        Annotated[TextSource, Tag("<text>")] | Annotated[ContentSource, Tag("<content>")],
        one_of('of type "text" or "content", since this server reads no PDF, file or address', type_of),
    ]
    title: str = ""
    context: str = ""


class SearchResultBlock(Block):
    _lacking = DocumentBlock._lacking
    type: Literal["search_result"]
    source: str
    title: str
    content: TextBlocks


class ToolReferenceBlock(Block):
    type: Literal["tool_reference"]
    tool_name: str


_Readable = (
    _Text | _Image | Annotated[DocumentBlock, Tag("<document>")] | Annotated[SearchResultBlock, Tag("<search_result>")]
)
_InResult = Annotated[
    _Readable | Annotated[ToolReferenceBlock, Tag("<tool_reference>")],
    one_of("a block of type text, image, document, search_result or tool_reference", type_of),
]


class ToolResultBlock(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Text | Annotated[list[_InResult], Field(fail_fast=True), LIST], STRING_OR_BLOCKS] = ""
    is_error: bool = False


class ToolUseBlock(Block):
    _harmless = frozenset({"cache_control", "caller"})
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ThinkingBlock(Block):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class RedactedThinkingBlock(Block):
    """Only Anthropic can read its `data`, which is therefore named as ignored."""

    type: Literal["redacted_thinking"]


UserBlock = Annotated[
    _Readable | Annotated[ToolResultBlock, Tag("<tool_result>")],
    one_of("a user's block, of type text, image, document, search_result or tool_result", type_of),
]
AssistantBlock = Annotated[
    _Text
    | Annotated[ToolUseBlock, Tag("<tool_use>")]
    | Annotated[ThinkingBlock, Tag("<thinking>")]
    | Annotated[RedactedThinkingBlock, Tag("<redacted_thinking>")],
    one_of("an assistant's block, of type text, tool_use, thinking or redacted_thinking", type_of),
]
