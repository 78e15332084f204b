"""The streamer that takes pieces of a parsed message."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from relume.pipelines.parsers.incremental import IncrementalParser
from relume.pipelines.streamers import ParsingStreamer, streaming_status
from relume.text.incremental import IncrementalDecoder
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ConfigError
from relume.types.parser import parsers_of
from relume.types.settings import brief
from relume.types.statuses import StreamingStatus


class TextParserStreamer(ParsingStreamer):
    """Subclass it and define `write(message)`. Each piece of text goes through the parsers, in their order."""

    def __init__(self, tokenizer: Tokenizer, parsers: Sequence[IncrementalParser] = ()) -> None:
        super().__init__(tokenizer, self._write)
        self.__parsers = parsers_of(IncrementalParser, parsers)
        self.__begin()

    def write(self, message: dict[str, Any]) -> StreamingStatus | bool | None:  # type: ignore[override]
        """`message` has what is new: `content`, and whatever the parsers have found."""
        if not isinstance(message, dict):
            raise ConfigError(f"a TextParserStreamer's write takes a dict, not {brief(message)}")
        return StreamingStatus.RUNNING

    def get_parsed_message(self) -> dict[str, Any]:
        """All the pieces so far, joined."""
        return deepcopy(self.__message)

    def reset(self) -> None:
        """Forget the answer. The pipelines call it before each one."""
        self.__begin()
        for parser in self.__parsers:
            parser.set_status(StreamingStatus.RUNNING)
            parser.reset()

    def end(self) -> None:
        self._receive(self._decoder.flush(), [])
        if self.__status == StreamingStatus.RUNNING:
            self.__parse("", final=True)

    def _write(self, chunk: str | Sequence[int]) -> StreamingStatus:
        """Feeds it text or tokens without a pipeline, under the name that openvino_genai has for this."""
        if isinstance(chunk, str):
            return self._receive(chunk, [])
        return self._receive("".join(map(self._decoder.push, chunk)), chunk)

    def _receive(self, text: str, tokens: Sequence[int]) -> StreamingStatus:
        self.__tokens += tokens
        if text and self.__status == StreamingStatus.RUNNING:
            self.__parse(text, final=False)
        return self.__status

    def __begin(self) -> None:
        self._decoder = IncrementalDecoder(self._tokenizer)
        self.__message: dict[str, Any] = {"content": ""}
        self.__tokens: list[int] = []  # those whose text has not come yet
        self.__status = StreamingStatus.RUNNING

    def __parse(self, text: str, final: bool) -> None:
        delta: dict[str, Any] = {}
        tokens, self.__tokens = self.__tokens, []
        for parser in self.__parsers:
            if text or not final:
                text = parser.parse(delta, text, list(tokens))
                if not isinstance(text, str):
                    raise ConfigError(f"{type(parser).__name__}.parse must return a text, not {brief(text)}")
            if final:
                held: dict[str, Any] = {}
                text += parser._release_held_text(held)
                _join(delta, held)
            self.__status = parser.get_status()
            if self.__status != StreamingStatus.RUNNING:
                break
        if final and not (text or any(delta.values())):
            return
        delta["content"] = text
        _join(self.__message, delta)
        reply = streaming_status(self.write(delta))
        if self.__status == StreamingStatus.RUNNING:
            self.__status = reply


def _join(message: dict[str, Any], delta: dict[str, Any]) -> None:
    for key, new in delta.items():
        if key not in message:
            message[key] = deepcopy(new)
        elif isinstance(new, dict) and isinstance(message[key], dict):
            _join(message[key], new)
        elif any(isinstance(new, kind) and isinstance(message[key], kind) for kind in (str, list)):
            message[key] += deepcopy(new)
        else:
            raise ConfigError(
                f"a parser set {key!r} to {brief(new)} after {brief(message[key])}; "
                "only texts, lists and dicts can come in pieces"
            )
