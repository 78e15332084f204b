"""A generating request of any API, from its admission to its last byte."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from relume.prompts.prompt import Prompt
from relume.server.engine_loop import EngineLoop, Exchange
from relume.server.errors import ApiError, as_api_error
from relume.server.sampling import choose_seed
from relume.server.transport import client_left, json_response
from relume.text.incremental import IncrementalDecoder
from relume.types.generation_config import GenerationConfig
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationStatus

Outputs = dict[int, GenerationOutput]  # by sequence: all samples of the first prompt, then those of the next

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]  # the second is for nginx


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int


class ResponseWriter(Protocol):
    """Puts the outputs of one HTTP request in the shape of its API."""

    media_type: str  # of a stream

    def whole(self, outputs: Outputs, usage: Usage) -> dict[str, Any]: ...

    def events(self, outputs: Outputs) -> bytes:
        """For a stream, from what is new. There may be nothing to send yet."""

    def last_events(self, usage: Usage) -> bytes: ...

    def error_events(self, error: ApiError) -> bytes:
        """End a stream that has begun."""


@dataclass(frozen=True)
class Generation:
    """What an API makes of a request's body."""

    prompts: list[Prompt]
    config: GenerationConfig
    seed: int | None  # None for a random one for each prompt
    decoder: IncrementalDecoder
    stream: bool
    writer: ResponseWriter


class GenerationResponse(Response):
    """Sends nothing before the first token, so that a failure up to then gets its own status.

    Output waits in the engine's request until the client takes it, so a slow reader holds up nobody.
    """

    def __init__(self, engine_loop: EngineLoop, prepare: Callable[[], Generation]) -> None:
        super().__init__()
        self._engine_loop, self._prepare = engine_loop, prepare
        self._streaming = False  # whether the status has been sent
        self._exchange: Exchange
        self._generation: Generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._exchange = self._engine_loop.admit()
        watcher = asyncio.create_task(self._watch(receive))
        try:
            self._generation = await self._engine_loop.prepare(self._exchange, self._submit)
            if self._generation.stream:
                await self._stream(send)
            else:
                while not await self._next_change():
                    pass
                response = await asyncio.to_thread(self._whole)
                await response(scope, receive, send)
        except Exception as error:
            if not self._streaming:
                raise
            failure = as_api_error(error)
            self._engine_loop.metrics.count_error(failure.status)
            await self._send(send, self._generation.writer.error_events(failure), last=True)
        finally:
            watcher.cancel()
            self._exchange.cancel(ApiError("the request has ended"))

    async def _watch(self, receive: Receive) -> None:
        self._exchange.cancel(await client_left(receive))

    def _submit(self) -> Generation:
        """Parsing, templates, tokenising and compiling grammars: all that takes time, in a worker thread."""
        generation = self._prepare()
        self._exchange.streaming = generation.stream
        for prompt in generation.prompts:
            generation.config.rng_seed = choose_seed(generation.seed)
            submission = prompt.submission(generation.config, text=generation.decoder.copy(), trim=False)
            self._engine_loop.submit(self._exchange, submission)
        return generation

    async def _next_change(self) -> bool:
        """Returns whether all output is there."""
        exchange = self._exchange
        await exchange.changed.wait()
        exchange.changed.clear()
        done = exchange.done  # first, since the engine's thread sets a status before it is done
        if exchange.failure:
            raise exchange.failure
        for request in exchange.requests:
            if request.status == GenerationStatus.IGNORED:
                raise ApiError(request.reason, code="generation_failed")
        return done

    def _whole(self) -> Response:
        return json_response(self._generation.writer.whole(self._read(), self._usage()))

    async def _stream(self, send: Send) -> None:
        writer = self._generation.writer
        while not await self._next_change():
            if events := writer.events(self._read()):
                await self._send(send, events, last=False)
        await self._send(send, writer.events(self._read()) + writer.last_events(self._usage()), last=True)

    async def _send(self, send: Send, events: bytes, last: bool) -> None:
        if not self._streaming:
            self._streaming = True
            content_type = b"content-type", f"{self._generation.writer.media_type}; charset=utf-8".encode()
            await send({"type": "http.response.start", "status": 200, "headers": [content_type, *_STREAM_HEADERS]})
        await send({"type": "http.response.body", "body": events, "more_body": not last})

    def _read(self) -> Outputs:
        samples = self._generation.config.num_return_sequences
        return {
            number * samples + sample: output
            for number, request in enumerate(self._exchange.requests)
            for sample, output in sorted(request.read().items())
        }

    def _usage(self) -> Usage:
        stats = [request.stats for request in self._exchange.requests]
        return Usage(
            prompt_tokens=sum(each.prompt_tokens for each in stats),
            cached_tokens=sum(each.cached_tokens for each in stats),
            generated_tokens=sum(each.generated_tokens for each in stats),
        )
