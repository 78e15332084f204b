"""The pipeline for questions about pictures."""

from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

from relume.pipelines.base import Pipeline
from relume.pipelines.parsers.results import add_parsed, warn_of_unused_parsers
from relume.pipelines.streamers import AsyncStreamer, await_with_streamer, run_with_streamer
from relume.prompts.inputs import split_inputs
from relume.runtime.arguments import as_list, name_arguments
from relume.runtime.core import Core
from relume.runtime.generate_call import GenerateCall
from relume.runtime.in_memory import load_vision_model
from relume.runtime.properties import Model, read_properties
from relume.text.tokenizer import Chat
from relume.types.errors import InputError
from relume.types.results import VLMDecodedResults


class VLMPipeline(Pipeline):
    def __init__(self, models_path: Model | Mapping[str, Any], *arguments: Any, **properties: Any) -> None:
        """`VLMPipeline(models_path, [tokenizer,] device="CPU", config={}, **properties)`

        The model is a folder, a hub name, or a GGUF file or its bytes. A GGUF's vision tower is in the
        file or bytes given as `mmproj`, or else in the one mmproj file beside it that fits.

        For an exported model in memory:
        `VLMPipeline(models, tokenizer, config_dir_path, device="CPU", generation_config=None, **properties)`
        """
        if isinstance(models_path, Mapping):
            super().__init__(load_vision_model(models_path, arguments, properties))
            return
        given = read_properties(("device", "config"), arguments, properties)
        super().__init__(Core.load(models_path, replace(given, tower=replace(given.tower, required=True))))

    def generate(
        self, prompt: str | Sequence[str] | Chat | None = None, *arguments: Any, **fields: Any
    ) -> VLMDecodedResults:
        """`generate(prompt, images=[], generation_config=None, streamer=None, **fields)`

        The prompt is a text or a chat. A picture is an array, a PIL image, a path or a file's bytes.
        `fields` are those of `GenerationConfig`, and apply to this call only.
        """
        name_arguments(arguments, fields, "streamer")
        streamer = fields.pop("streamer", None)
        call = self._preparation(prompt, fields, streamer is not None)()
        run_with_streamer(call, streamer)
        return _results(call, streamer)

    __call__ = generate

    async def agenerate(
        self, prompt: str | Sequence[str] | Chat | None = None, *arguments: Any, **fields: Any
    ) -> VLMDecodedResults:
        """`generate` for asyncio. Concurrent tasks share the batch, and a cancelled one stops within a step."""
        name_arguments(arguments, fields, "streamer")
        streamer = fields.pop("streamer", None)
        call = self._async_call(self._preparation(prompt, fields, streamer is not None))
        return _results(await await_with_streamer(call, streamer), streamer)

    def stream(self, prompt: str | Chat | None = None, *arguments: Any, **fields: Any) -> Generator[str, None, None]:
        """The answer in pieces that join to what `generate` returns. Leaving early stops it."""
        name_arguments(arguments, fields)
        return self._preparation(prompt, fields, streaming=True, parsed=False)().text_pieces()

    def astream(self, prompt: str | Chat | None = None, *arguments: Any, **fields: Any) -> AsyncGenerator[str, None]:
        """`stream` for `async for`."""
        name_arguments(arguments, fields)
        return self._async_stream(self._preparation(prompt, fields, streaming=True, parsed=False))

    def _preparation(
        self, prompt: Any, fields: dict[str, Any], streaming: bool, parsed: bool = True
    ) -> Callable[[], GenerateCall]:
        """Checks what is quick to check, and returns the rest of the work, which any thread may do."""
        started, core, chat = perf_counter(), self._core, self._chat
        inputs = [
            item for each in (prompt, fields.pop("history", None)) if each is not None for item in split_inputs(each)
        ]
        if len(inputs) != 1 or isinstance(inputs[0], list):
            raise InputError("give one text or one chat; ContinuousBatchingPipeline takes several")
        images = as_list(fields.pop("images", None))
        config = core.config_for(fields.pop("generation_config", None), fields)
        if not parsed:
            warn_of_unused_parsers([config], "a stream")
        return lambda: GenerateCall(
            core, [core.tower.bind(inputs[0], images, chat)], [config], chat, streaming, started
        )


def _results(call: GenerateCall, streamer: AsyncStreamer | None) -> VLMDecodedResults:
    [results] = call.vlm_results()
    add_parsed(results, call.configs[0], streamer)
    return results
