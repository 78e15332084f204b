"""Parsers of a finished answer."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from relume.answers.literals import read_value
from relume.answers.python_calls import read_python_calls
from relume.answers.scanner import NoCallError, Parsing, Scanner, finished
from relume.types.errors import InputError
from relume.types.parser import Parser
from relume.types.settings import brief, flag, require


class ThoughtTags:
    """The settings that the whole and the incremental reasoning parser share."""

    def __init__(self, expect_open_tag: bool, keep_original_content: bool, open_tag: str, close_tag: str) -> None:
        expected = flag("expect_open_tag", expect_open_tag)
        for name, tag, needed in (("open_tag", open_tag, expected), ("close_tag", close_tag, True)):
            require(isinstance(tag, str) and (tag or not needed), f"{name} must be a non-empty text, not {brief(tag)}")
        self.opener, self.closer = open_tag if expected else "", close_tag
        self.stay_in_content = flag("keep_original_content", keep_original_content)


class ReasoningParser(Parser):
    """Sets `reasoning_content` to the first thought. Without `expect_open_tag`, the answer begins inside it."""

    def __init__(
        self,
        expect_open_tag: bool = True,
        keep_original_content: bool = True,
        open_tag: str = "<think>",
        close_tag: str = "</think>",
    ) -> None:
        self._tags = ThoughtTags(expect_open_tag, keep_original_content, open_tag, close_tag)

    def parse(self, message: dict[str, Any]) -> None:
        tags, content = self._tags, _content(message)
        before, _, rest = content.partition(tags.opener) if tags.opener else ("", "", content)
        thought, closed, after = rest.partition(tags.closer)
        found = closed or not tags.opener
        message["reasoning_content"] = thought if found else ""
        if found and not tags.stay_in_content:
            message["content"] = before + after


class DeepSeekR1ReasoningParser(ReasoningParser):
    def __init__(self) -> None:
        super().__init__(expect_open_tag=False)


class Phi4ReasoningParser(ReasoningParser):
    def __init__(self) -> None:
        super().__init__(expect_open_tag=True)


class Llama3JsonToolParser(Parser):
    """Sets `tool_calls` to the JSON objects in the answer, if it has any."""

    def parse(self, message: dict[str, Any]) -> None:
        calls, may_be_nested = [], False
        for value in _read_each(_content(message), "{", read_value):
            may_be_nested |= value is None  # what follows a fault may be a part of the faulty call
            if value is not None and ("name" in value or not may_be_nested):
                calls.append(value)
        if calls:
            message["tool_calls"] = calls


class Llama3PythonicToolParser(Parser):
    """Sets `tool_calls` from lists like `[weather(city="Oslo", days=2)]`, if the answer has any."""

    def parse(self, message: dict[str, Any]) -> None:
        if calls := [call for found in _read_each(_content(message), "[", read_python_calls) for call in found or ()]:
            message["tool_calls"] = calls


class VLLMParserWrapper(Parser):
    """Runs one of vLLM's parsers. It gives `reasoning` and `content`, or the fields of its extracted tool calls."""

    def __init__(self, py_parser: Any) -> None:
        require(
            hasattr(py_parser, "extract_tool_calls") or hasattr(py_parser, "extract_reasoning"),
            f"py_parser must have the method extract_tool_calls or extract_reasoning; {brief(py_parser)} has neither",
        )
        self._parser = py_parser

    def parse(self, message: dict[str, Any]) -> None:
        content = _content(message)
        if hasattr(self._parser, "extract_reasoning"):
            pair = self._parser.extract_reasoning(content, None)
            is_pair = isinstance(pair, tuple) and len(pair) == 2
            require(is_pair, f"extract_reasoning must return (reasoning, content), not {brief(pair)}")
            message["reasoning"], message["content"] = (text or "" for text in pair)
            content = message["content"]
        if hasattr(self._parser, "extract_tool_calls"):
            found = self._parser.extract_tool_calls(content, None)
            dump: Any = getattr(found, "model_dump_json", None) or getattr(found, "json", None)
            require(dump, f"extract_tool_calls must return a Pydantic model, not {brief(found)}")
            message.update(json.loads(dump()))


def _content(message: Any) -> str:
    if not (isinstance(message, dict) and isinstance(content := message.get("content"), str)):
        raise InputError(f'a message must be a dict whose "content" is a text, not {brief(message)}')
    return content


def _read_each(text: str, opener: str, read: Callable[[Scanner], Parsing[Any]]) -> Iterator[Any]:
    """What `read` finds from each opener on, or None where it fails. No text is read twice."""
    scanner = Scanner()
    scanner.feed(text, final=True)  # not `stopped`: the token budget may have cut a call short
    while finished(scanner.pass_on(lambda _: None, opener)):
        try:
            yield finished(read(scanner))
        except NoCallError:
            yield None
