"""The two kinds of streamer: a callable that takes text, and an object that takes tokens."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from relume.text.incremental import IncrementalDecoder
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ConfigError
from relume.types.results import GenerationOutput
from relume.types.settings import brief, flag, require, unknown_name
from relume.types.statuses import StreamingStatus
from relume.types.tensor import as_array

if TYPE_CHECKING:
    from relume.runtime.async_call import AsyncCall
    from relume.runtime.generate_call import GenerateCall

TextCallback = Callable[[str], StreamingStatus | bool | None]


class StreamerBase:
    """Subclass it to receive tokens. The pipelines pass lists."""

    def write(self, token: int | Sequence[int]) -> StreamingStatus | bool | None:
        raise NotImplementedError(f"{type(self).__name__} must define write(token)")

    def end(self) -> None:
        """Called once, however the generation ends."""


Streamer = TextCallback | StreamerBase
AsyncStreamer = Streamer | Callable[[str], Awaitable[StreamingStatus | bool | None]]


class TextStreamer(StreamerBase):
    """Turns tokens into pieces of text, none of them empty or ending inside a character."""

    def __init__(
        self, tokenizer: Tokenizer, callback: TextCallback, detokenization_params: Mapping[str, Any] | None = None
    ) -> None:
        params = dict(detokenization_params or {})
        self._skip_special_tokens = flag("skip_special_tokens", params.pop("skip_special_tokens", True))
        for name in params:
            raise unknown_name("detokenization parameter", name, ["skip_special_tokens"])
        self._tokenizer, self._callback = tokenizer, callback
        self._decoder = IncrementalDecoder(tokenizer, self._skip_special_tokens)

    def write(self, token: int | Sequence[int]) -> StreamingStatus:
        tokens = as_array(token).ravel().tolist()
        return _send_text(self._callback, "".join(map(self._decoder.push, tokens)))

    def end(self) -> None:
        rest, self._decoder = self._decoder.flush(), IncrementalDecoder(self._tokenizer, self._skip_special_tokens)
        _send_text(self._callback, rest)


class ParsingStreamer(TextStreamer):
    """What the pipelines need of a `TextParserStreamer`, whose readers only its users pay for importing."""

    def reset(self) -> None:
        raise NotImplementedError

    def get_parsed_message(self) -> dict[str, Any]:
        raise NotImplementedError

    def _receive(self, text: str, tokens: Sequence[int]) -> StreamingStatus:
        raise NotImplementedError


def run_with_streamer(call: "GenerateCall", streamer: Streamer | None) -> None:
    if streamer is None:
        call.run()
        return
    _make_ready(streamer)
    call.run(partial(_send, streamer), streamer.end if isinstance(streamer, StreamerBase) else None)


async def await_with_streamer(call: "AsyncCall", streamer: AsyncStreamer | None) -> "GenerateCall":
    if streamer is None:
        return await call.run(None)
    _make_ready(streamer)
    try:
        return await call.run(partial(_send_and_await, streamer))
    finally:
        if isinstance(streamer, StreamerBase):
            await _result_of(streamer.end)


def _make_ready(streamer: AsyncStreamer) -> None:
    require(
        isinstance(streamer, StreamerBase) or (callable(streamer) and not isinstance(streamer, type)),
        f"streamer must be a callable or a StreamerBase, not {brief(streamer)}",
    )
    if isinstance(streamer, ParsingStreamer):
        require(
            hasattr(streamer, "_tokenizer"), f"{type(streamer).__name__} must call super().__init__(tokenizer, ...)"
        )
        streamer.reset()


def _send(streamer: Streamer, output: GenerationOutput) -> StreamingStatus:
    return streaming_status(_reply_of(streamer, output))


async def _send_and_await(streamer: AsyncStreamer, output: GenerationOutput) -> StreamingStatus:
    return streaming_status(await _result_of(partial(_reply_of, streamer, output)))


async def _result_of(function: Callable[[], object]) -> object:
    """Whether it is `def` or `async def`."""
    result = function()
    return await result if isinstance(result, Awaitable) else result


def _reply_of(streamer: AsyncStreamer, output: GenerationOutput) -> object:
    if isinstance(streamer, ParsingStreamer):
        return streamer._receive(output.text, output.generated_ids)
    if type(streamer) is TextStreamer and streamer._skip_special_tokens:
        streamer = streamer._callback  # the engine's text is cut exactly at a stop string, which tokens cannot be
    if not isinstance(streamer, StreamerBase):
        return streamer(output.text) if output.text else None
    return streamer.write(output.generated_ids) if output.generated_ids else None


def _send_text(callback: TextCallback, text: str) -> StreamingStatus:
    return streaming_status(callback(text) if text else None)


def streaming_status(reply: object) -> StreamingStatus:
    if isinstance(reply, StreamingStatus):
        return reply
    if not reply or reply is True:
        return StreamingStatus.STOP if reply else StreamingStatus.RUNNING
    if isinstance(reply, Coroutine):
        reply.close()  # or Python would also warn that it was never awaited
        raise ConfigError("an async def streamer needs agenerate, and cannot be part of a TextStreamer")
    # A count, such as `file.write` returns, would otherwise be read as a status and cut the answer short.
    raise ConfigError(f"a streamer must return None, a bool or a StreamingStatus, not {brief(reply)}")
