"""Parsers of an answer that is still arriving."""

from collections.abc import Sequence
from typing import Any

from relume.answers.scanner import Parsing, Scanner
from relume.pipelines.parsers.whole import ThoughtTags
from relume.types.settings import brief, require
from relume.types.statuses import StreamingStatus


class IncrementalParser:
    """Subclass it, and give it to a `TextParserStreamer`."""

    __status = StreamingStatus.RUNNING  # a name that a subclass's own cannot clash with

    def parse(self, delta_message: dict[str, Any], delta_text: str, delta_tokens: Sequence[int] | None = None) -> str:
        """Put what is new into `delta_message`, and return the text that goes on as content."""
        raise NotImplementedError(f"{type(self).__name__} must define parse(delta_message, delta_text, delta_tokens)")

    def reset(self) -> None:
        """Called before each answer."""
        self.__status = StreamingStatus.RUNNING

    def get_status(self) -> StreamingStatus:
        return self.__status

    def set_status(self, status: StreamingStatus) -> None:
        """Any but `RUNNING` ends the answer after this piece."""
        require(isinstance(status, StreamingStatus), f"status must be a StreamingStatus, not {brief(status)}")
        self.__status = status

    def _release_held_text(self, delta_message: dict[str, Any]) -> str:
        """As `parse`, when the answer has ended."""
        return ""


class ReasoningIncrementalParser(IncrementalParser):
    """Gives the first thought as `reasoning_content`. It holds back only text that may be the start of a tag."""

    def __init__(
        self,
        expect_open_tag: bool = True,
        keep_original_content: bool = True,
        open_tag: str = "<think>",
        close_tag: str = "</think>",
    ) -> None:
        self._tags = ThoughtTags(expect_open_tag, keep_original_content, open_tag, close_tag)
        self._splitter = _ThoughtSplitter(self._tags)

    def parse(self, delta_message: dict[str, Any], delta_text: str, delta_tokens: Sequence[int] | None = None) -> str:
        return self._splitter.split(delta_message, delta_text, final=False)

    def reset(self) -> None:
        super().reset()
        self._splitter = _ThoughtSplitter(self._tags)

    def _release_held_text(self, delta_message: dict[str, Any]) -> str:
        return self._splitter.split(delta_message, "", final=True)


class DeepSeekR1ReasoningIncrementalParser(ReasoningIncrementalParser):
    def __init__(self) -> None:
        super().__init__(expect_open_tag=False)


class Phi4ReasoningIncrementalParser(ReasoningIncrementalParser):
    def __init__(self) -> None:
        super().__init__(expect_open_tag=True)


class _ThoughtSplitter:
    """One answer's progress through its thought."""

    def __init__(self, tags: ThoughtTags) -> None:
        self._tags, self._scanner = tags, Scanner()
        self._content: list[str] = []
        self._thought: list[str] = []
        self._parsing = self._read()

    def split(self, delta_message: dict[str, Any], text: str, final: bool) -> str:
        self._scanner.feed(text, final)
        next(self._parsing, None)
        if self._thought:
            delta_message["reasoning_content"] = "".join(self._thought)
        content = "".join(self._content)
        del self._content[:], self._thought[:]
        return content

    def _read(self) -> Parsing[None]:
        scanner, tags = self._scanner, self._tags
        if tags.opener and not (yield from scanner.pass_on(self._content.append, tags.opener)):
            return
        self._keep((yield from scanner.take(tags.opener)))
        yield from scanner.pass_on(self._think, tags.closer)
        self._keep((yield from scanner.take(tags.closer)))
        yield from scanner.pass_on(self._content.append)

    def _think(self, text: str) -> None:
        self._thought.append(text)
        self._keep(text)

    def _keep(self, text: str) -> None:
        if self._tags.stay_in_content:
            self._content.append(text)
