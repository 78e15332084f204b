"""The pipeline for programs that ask and wait."""

from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from functools import partial
from time import perf_counter
from typing import Any, overload

from relume.pipelines.base import Pipeline
from relume.pipelines.parsers.results import add_parsed, warn_of_unused_parsers
from relume.pipelines.streamers import AsyncStreamer, Streamer, await_with_streamer, run_with_streamer
from relume.prompts.inputs import split_inputs
from relume.runtime.core import Core
from relume.runtime.generate_call import GenerateCall
from relume.runtime.in_memory import load_text_model
from relume.runtime.properties import Model, read_properties
from relume.sources.memory import is_in_memory
from relume.text.tokenizer import Chat
from relume.types.errors import InputError
from relume.types.generation_config import GenerationConfig
from relume.types.results import DecodedResults, EncodedResults
from relume.types.tensor import Tokens


class LLMPipeline(Pipeline):
    def __init__(self, models_path: Model, *arguments: Any, **properties: Any) -> None:
        """`LLMPipeline(models_path, [tokenizer,] device="CPU", config={}, **properties)`

        The model is a GGUF file or its bytes, a folder or a hub name. For an exported model in memory:
        `LLMPipeline(xml_text, weights, tokenizer, device="CPU", generation_config=None, **properties)`
        """
        if is_in_memory(models_path, arguments[0] if arguments else properties.get("weights")):
            super().__init__(load_text_model(models_path, arguments, properties))
            return
        super().__init__(Core.load(models_path, read_properties(("device", "config"), arguments, properties)))

    @overload
    def generate(
        self,
        inputs: str,
        generation_config: GenerationConfig | None = None,
        streamer: Streamer | None = None,
        **fields: Any,
    ) -> str | DecodedResults: ...
    @overload
    def generate(
        self,
        inputs: Sequence[str] | Chat | Sequence[Chat],
        generation_config: GenerationConfig | None = None,
        streamer: Streamer | None = None,
        **fields: Any,
    ) -> DecodedResults: ...
    @overload
    def generate(
        self,
        inputs: Tokens,
        generation_config: GenerationConfig | None = None,
        streamer: Streamer | None = None,
        **fields: Any,
    ) -> EncodedResults: ...
    def generate(
        self,
        inputs: Any,
        generation_config: GenerationConfig | None = None,
        streamer: Streamer | None = None,
        **fields: Any,
    ) -> str | DecodedResults | EncodedResults:
        """Answer a text, a chat, token ids, or a list of these. One answer to one bare text is a plain `str`.

        `fields` are those of `GenerationConfig`, and apply to this call only.
        """
        config = self._core.config_for(generation_config, fields)
        call = self._preparation(inputs, config, streaming=streamer is not None)()
        run_with_streamer(call, streamer)
        return _results(call, inputs, streamer)

    __call__ = generate

    @overload
    async def agenerate(
        self,
        inputs: str,
        generation_config: GenerationConfig | None = None,
        streamer: AsyncStreamer | None = None,
        **fields: Any,
    ) -> str | DecodedResults: ...
    @overload
    async def agenerate(
        self,
        inputs: Sequence[str] | Chat | Sequence[Chat],
        generation_config: GenerationConfig | None = None,
        streamer: AsyncStreamer | None = None,
        **fields: Any,
    ) -> DecodedResults: ...
    @overload
    async def agenerate(
        self,
        inputs: Tokens,
        generation_config: GenerationConfig | None = None,
        streamer: AsyncStreamer | None = None,
        **fields: Any,
    ) -> EncodedResults: ...
    async def agenerate(
        self,
        inputs: Any,
        generation_config: GenerationConfig | None = None,
        streamer: AsyncStreamer | None = None,
        **fields: Any,
    ) -> str | DecodedResults | EncodedResults:
        """`generate` for asyncio. Concurrent tasks share the batch, and a cancelled one stops within a step."""
        config = self._core.config_for(generation_config, fields)
        call = self._async_call(self._preparation(inputs, config, streaming=streamer is not None))
        return _results(await await_with_streamer(call, streamer), inputs, streamer)

    def stream(
        self, inputs: str | Chat | Tokens, generation_config: GenerationConfig | None = None, **fields: Any
    ) -> Generator[str, None, None]:
        """The answer to one prompt, in pieces that join to what `generate` returns. Leaving early stops it."""
        return self._stream_preparation(inputs, generation_config, fields)().text_pieces()

    def astream(
        self, inputs: str | Chat | Tokens, generation_config: GenerationConfig | None = None, **fields: Any
    ) -> AsyncGenerator[str, None]:
        """`stream` for `async for`."""
        return self._async_stream(self._stream_preparation(inputs, generation_config, fields))

    def _stream_preparation(
        self, inputs: Any, config: GenerationConfig | None, fields: dict[str, Any]
    ) -> Callable[[], GenerateCall]:
        config = self._core.config_for(config, fields)
        warn_of_unused_parsers([config], "a stream")
        return self._preparation(inputs, config, streaming=True)

    def _preparation(self, inputs: Any, config: GenerationConfig, streaming: bool) -> Callable[[], GenerateCall]:
        """Checks what is quick to check, and returns the rest of the work, which any thread may do."""
        if not (items := split_inputs(inputs)):
            raise InputError("the list of prompts or tokens is empty; give at least one")
        return partial(GenerateCall, self._core, items, [config] * len(items), self._chat, streaming, perf_counter())


def _results(call: GenerateCall, inputs: Any, streamer: AsyncStreamer | None) -> str | DecodedResults | EncodedResults:
    call.raise_if_ignored()
    outputs = [output for request in call.requests for output in request.results()]
    if isinstance(inputs, str) and len(outputs) == 1:
        warn_of_unused_parsers(call.configs, "the plain text that answers one bare text")
        return outputs[0].text
    scores, reasons = [output.score for output in outputs], [output.finish_reason for output in outputs]
    if call.is_text:
        results = DecodedResults([output.text for output in outputs], scores, reasons, *call.metrics())
        add_parsed(results, call.configs[0], streamer)
        return results
    warn_of_unused_parsers(call.configs, "an EncodedResults")
    return EncodedResults([output.generated_ids for output in outputs], scores, reasons, *call.metrics())
