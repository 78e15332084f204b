"""A generating request of any API: handing it to the engine, and its outputs to the client."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from relume.prompts.prompt import Prompt
from relume.server.catalog import Catalog
from relume.server.errors import ApiError
from relume.server.exchanges import Exchanges
from relume.server.preparation import Preparation, off_loop
from relume.server.responses import Dialect, ExchangeResponse
from relume.server.sampling import Sampling, choose_seed
from relume.server.served import ServedModel
from relume.server.transport import json_response
from relume.text.incremental import IncrementalDecoder
from relume.types.errors import StructureError
from relume.types.generation_config import GenerationConfig
from relume.types.results import GenerationOutput

Outputs = dict[int, GenerationOutput]  # by sequence: all samples of the first prompt, then those of the next

# Bytes of memory.
_PROMPT_TOKEN_BYTES = 64
_ANSWER_TOKEN_BYTES = 768  # and as much again for each log-probability, with its JSON
_SEQUENCE_BYTES = 4096
_BIAS_BYTES = 192
_MATCHER_BYTES = 2**17  # a sequence's place in a grammar
_GRAMMAR_CHARACTER_BYTES = 128

_INLINE_LOG_PROBS = 1024  # more than this many tokens or log-probabilities are not written on the event loop
_LEAST_LOG_PROB = -9999.0


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    prompt_seconds: float = 0.0  # from its submission to the first token
    answer_seconds: float = 0.0  # from there to the last


class ResponseWriter(ABC):
    """Puts the outputs of one HTTP request in the shape of its API."""

    @abstractmethod
    def whole(self, outputs: Outputs, usage: Usage) -> dict[str, Any]: ...

    @abstractmethod
    def events(self, outputs: Outputs, usage: Usage) -> bytes:
        """For a stream, from what is new and the usage so far. There may be nothing to send yet."""

    @abstractmethod
    def last_events(self, usage: Usage) -> bytes: ...

    def keep_alive_events(self) -> bytes | None:
        """None if the API's `Dialect` has all that it takes."""
        return None

    def error_events(self, error: ApiError) -> bytes | None:
        """They end a stream that has begun. None if the API's `Dialect` has all that it takes."""
        return None


@dataclass(frozen=True)
class Generation:
    """What an API makes of a request's body."""

    model: ServedModel
    prompts: list[Prompt]
    config: GenerationConfig
    sampling: Sampling
    decoder: IncrementalDecoder
    writer: ResponseWriter


Prepared = Generation | dict[str, Any]  # the latter is all the answer to a request that asks for no tokens


class GenerationResponse(ExchangeResponse):
    """Output waits in the engine's request until the client takes it, so a slow reader holds up nobody."""

    def __init__(
        self, exchanges: Exchanges, catalog: Catalog, dialect: Dialect, prepare: Callable[[Preparation], Prepared]
    ) -> None:
        """`prepare` says as soon as it can whether the exchange is `streaming`."""
        super().__init__(exchanges, catalog, dialect)
        self._prepare = prepare
        self._generation: Generation
        self._idle_writer: ResponseWriter | None = None  # None until there is one, and while a thread uses it

    def _keep_alive_events(self) -> bytes:
        return (self._idle_writer and self._idle_writer.keep_alive_events()) or super()._keep_alive_events()

    def _error_events(self, failure: ApiError) -> bytes:
        return (self._idle_writer and self._idle_writer.error_events(failure)) or super()._error_events(failure)

    async def _answer(self, preparation: Preparation) -> None:
        if isinstance(ready := await self._exchanges.prepare(self._exchange, partial(self._submit, preparation)), dict):
            await self._send_whole(json_response(ready))
            return
        self._generation = ready
        self._idle_writer = writer = self._generation.writer
        if self._exchange.streaming:
            while not await self._next_change():
                if events := await self._new_events():
                    await self._send_events(events)
            await self._send_events(await self._new_events() + writer.last_events(self._usage()), last=True)
        else:
            while not await self._next_change():
                pass
            await self._send_whole(await off_loop(lambda: json_response(writer.whole(self._read(), self._usage()))))

    def _submit(self, preparation: Preparation) -> Prepared:
        """Parsing, templates, tokenising and compiling grammars: all that takes time, in a worker thread."""
        if isinstance(generation := self._prepare(preparation), dict):
            return generation
        config, prompts = generation.config, generation.prompts
        self._exchange.token_bytes = _token_bytes(config)
        preparation.expect("text", sum(_prompt_bytes(prompt, config) for prompt in prompts))
        preparation.expect("body", 0)
        for prompt in prompts:
            preparation.go_on(1e-5 * _grammar_length(config))
            config.rng_seed = choose_seed(generation.sampling.seed)
            submission = prompt.submission(config, text=generation.decoder.copy(), trim=False)
            if not generation.sampling.share_prefix:
                submission = replace(submission, cache_salt=secrets.token_hex(16))
            try:
                generation.model.submit(self._exchange, submission)
            except StructureError as error:
                raise StructureError("grammar" if generation.sampling.own_grammar else "schema", error.cause) from None
        return generation

    async def _new_events(self) -> bytes:
        outputs = self._read()
        write = partial(self._generation.writer.events, outputs, self._usage())
        tokens = sum(len(output.generated_ids) for output in outputs.values())
        if tokens * (1 + self._generation.config.logprobs) <= _INLINE_LOG_PROBS:
            return write()
        self._idle_writer = None
        events = await off_loop(write)
        self._idle_writer = self._generation.writer
        return events

    def _read(self) -> Outputs:
        samples = self._generation.config.num_return_sequences
        return {
            number * samples + sample: output
            for number, request in enumerate(self._exchange.requests)
            for sample, output in sorted(request.read().items())
        }

    def _usage(self) -> Usage:
        stats = [request.stats for request in self._exchange.requests]
        stepped = [each for each in stats if each.steps]
        first = min((each.steps[0].ended for each in stepped), default=0.0)
        return Usage(
            prompt_tokens=sum(each.prompt_tokens for each in stats),
            cached_tokens=sum(each.cached_tokens for each in stats),
            generated_tokens=sum(each.generated_tokens for each in stats),
            prompt_seconds=first - min((each.arrived for each in stepped), default=0.0),
            answer_seconds=max((each.steps[-1].ended for each in stepped), default=0.0) - first,
        )


def finite(log_prob: float) -> float:
    """JSON has no infinity."""
    return max(log_prob, _LEAST_LOG_PROB)


def _grammar_length(config: GenerationConfig) -> int:
    return len(config.structured_output_config.grammar or "") if config.structured_output_config else 0


def _token_bytes(config: GenerationConfig) -> int:
    return _ANSWER_TOKEN_BYTES * (config.logprobs + 2 if config.logprobs else 1)


def _prompt_bytes(prompt: Prompt, config: GenerationConfig) -> int:
    """All that it holds before its first new token. Each sample has its own list of tokens, and its own echo."""
    token = 8 if not config.echo else _token_bytes(config) if config.logprobs else _PROMPT_TOKEN_BYTES
    sample = _SEQUENCE_BYTES + token * len(prompt.tokens) + _MATCHER_BYTES * bool(config.structured_output_config)
    settings = _BIAS_BYTES * len(config.logit_bias) + _GRAMMAR_CHARACTER_BYTES * _grammar_length(config)
    return _PROMPT_TOKEN_BYTES * len(prompt.tokens) + settings + config.num_return_sequences * sample
