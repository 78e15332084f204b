"""From Anthropic's system prompt, messages and blocks to the library's messages."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from relume.server.apis.anthropic.blocks import (
    Block,
    DocumentBlock,
    ImageBlock,
    SearchResultBlock,
    TextBlock,
    TextSource,
    ThinkingBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from relume.server.apis.anthropic.schemas import CountRequest, SystemMessage
from relume.server.apis.anthropic.thinking import thought_of
from relume.server.errors import ApiError
from relume.server.fields import read_base64
from relume.types.chat_history import Message

Placed = tuple[Block, str]  # with its path in the body
Part = str | bytes  # a text or a picture

# Claude Code's note to Anthropic's billing. It changes from request to request, so no prefix after it would be reused.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def read_messages(body: CountRequest) -> list[Message]:
    """As at Anthropic, neighbours with the same role are one turn."""
    messages, called = _system_turn(_placed(body.system, "system")), set[str]()
    last_user = max((at for at, message in enumerate(body.messages) if message.role == "user"), default=0)
    shown = [
        (message.role, _placed(message.content, f"messages[{at}].content"))
        for at, message in enumerate(body.messages)
        if not (isinstance(message, SystemMessage) and message.clear_at == "next_user_message" and at < last_user)
    ]
    for role, run in groupby(shown, key=lambda each: each[0]):
        blocks = [placed for _, content in run for placed in content]
        if role == "assistant":
            messages.append(_assistant_turn(blocks))
            called.update(block.id for block, _ in blocks if isinstance(block, ToolUseBlock))
        else:
            messages += _user_turn(blocks, called) if role == "user" else _system_turn(blocks)
    return messages


def _placed(content: str | Sequence[Block], param: str) -> list[Placed]:
    if isinstance(content, str):
        return [(TextBlock(type="text", text=content), param)]
    return [(block, f"{param}[{at}]") for at, block in enumerate(content)]


def _system_turn(blocks: list[Placed]) -> list[Message]:
    text = _content(BILLING_LINE.sub("", block.text) for block, _ in blocks if isinstance(block, TextBlock))
    return [{"role": "system", "content": text}] if text else []


def _user_turn(blocks: list[Placed], called: set[str]) -> list[Message]:
    """Templates want the results right after their calls, so what the user says follows them."""
    results = [_result(block, param, called) for block, param in blocks if isinstance(block, ToolResultBlock)]
    said = _content(_parts(placed for placed in blocks if not isinstance(placed[0], ToolResultBlock)))
    return [*results, {"role": "user", "content": said}] if said or not results else results


def _result(block: ToolResultBlock, param: str, called: set[str]) -> Message:
    if block.tool_use_id not in called:
        raise ApiError(f"{param}.tool_use_id is not the id of an earlier tool_use block", param=param)
    verdict = "The tool failed:" if block.is_error else ""  # no template has a place for the flag
    content = _content([verdict, *_parts(_placed(block.content, f"{param}.content"))])
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


def _assistant_turn(blocks: list[Placed]) -> Message:
    said = _content(block.text for block, _ in blocks if isinstance(block, TextBlock))
    thought = _content(thought_of(block, param) for block, param in blocks if isinstance(block, ThinkingBlock))
    calls = [
        {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": block.input}}
        for block, _ in blocks
        if isinstance(block, ToolUseBlock)
    ]
    extras = {"reasoning_content": thought, "tool_calls": calls}
    return {"role": "assistant", "content": said} | {name: value for name, value in extras.items() if value}


def _parts(blocks: Iterable[Placed]) -> Iterator[Part]:
    for block, param in blocks:
        match block:
            case TextBlock():
                yield block.text
            case ImageBlock():
                yield read_base64(block.source.data, f"{param}.source.data")
            case DocumentBlock():
                content = block.source.data if isinstance(block.source, TextSource) else block.source.content
                parts = _parts(_placed(content, f"{param}.source.content"))
                yield from _document(parts, title=block.title, context=block.context)
            case SearchResultBlock():
                yield from _document((each.text for each in block.content), title=block.title, source=block.source)
            case ToolReferenceBlock():
                yield f"The tool {block.tool_name} is available."
            case _:
                raise AssertionError(f"the schema let {param} through")


def _document(parts: Iterable[Part], **labels: str) -> list[Part]:
    heading = [f"<{name}>{text}</{name}>" for name, text in labels.items() if text]
    return ["<document>", *heading, *parts, "</document>"]


def _content(parts: Iterable[Part]) -> str | list[dict[str, Any]]:
    """Texts become lines of one text, which a template that reads parts would run together."""
    merged: list[dict[str, Any]] = []
    for is_text, run in groupby(filter(lambda part: part != "", parts), key=lambda part: isinstance(part, str)):
        if is_text:
            merged.append({"type": "text", "text": "\n".join(map(str, run))})
        else:
            merged += [{"type": "image", "image": picture} for picture in run]
    return merged if any("image" in part for part in merged) else "".join(part["text"] for part in merged)
