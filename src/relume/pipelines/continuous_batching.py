"""The pipeline for programs that add requests as they come and step the engine themselves."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any
from weakref import WeakSet, finalize

from relume.engine.request import Request
from relume.pipelines.base import Pipeline
from relume.pipelines.handle import GenerationHandle
from relume.pipelines.parsers.results import add_parsed, warn_of_unused_parsers
from relume.pipelines.streamers import AsyncStreamer, await_with_streamer, run_with_streamer
from relume.prompts.inputs import Input, split_inputs
from relume.runtime.arguments import as_list, name_arguments
from relume.runtime.core import Core
from relume.runtime.generate_call import GenerateCall
from relume.runtime.properties import Model, read_properties
from relume.runtime.timings import request_metrics
from relume.types.chat_history import ChatHistory
from relume.types.errors import InputError, RelumeError
from relume.types.generation_config import GenerationConfig
from relume.types.results import EncodedGenerationResult, GenerationResult, VLMDecodedResults
from relume.types.scheduler_config import SchedulerConfig
from relume.types.settings import count, require
from relume.types.statuses import GenerationStatus

_ARGUMENTS = ("scheduler_config", "device", "properties", "tokenizer_properties", "vision_encoder_properties")
_INPUT_KEYWORDS = ("prompt", "prompts", "input_ids", "histories")
_Results = list[GenerationResult] | list[EncodedGenerationResult] | list[VLMDecodedResults]


class ContinuousBatchingPipeline(Pipeline):
    def __init__(self, models_path: Model, *arguments: Any, **properties: Any) -> None:
        """`ContinuousBatchingPipeline(models_path, [tokenizer,] scheduler_config, device="CPU", properties={})`

        Properties may also be keywords.
        """
        given = read_properties(_ARGUMENTS, arguments, properties)
        given = replace(given, scheduler_config=given.scheduler_config or SchedulerConfig())
        super().__init__(Core.load(models_path, given))
        self._added: WeakSet[Request] = WeakSet()
        # Nothing can step a pipeline that is gone, and its handles would wait for ever.
        finalize(self, self._core.engine.close).atexit = False

    def get_config(self) -> GenerationConfig:
        return self.get_generation_config()

    def add_request(self, request_id: int, prompt: Any = None, *arguments: Any, **fields: Any) -> GenerationHandle:
        """`add_request(request_id, prompt, [images,] generation_config=None, **fields)`

        Queue a text, a chat or token ids. A text is taken as it is written, unless `images` is given.
        May be called while another thread steps.
        """
        started = perf_counter()
        count("request_id", request_id)
        inputs = _take_inputs(prompt, fields) or [[]]
        name_arguments(arguments, fields)
        images = fields.pop("images", None)
        config = self._core.config_for(fields.pop("generation_config", None), fields)
        if len(inputs) > 1:
            raise InputError(f"add_request takes one prompt, not {len(inputs)}; add a request for each")
        given = inputs[0] if images is None else self._core.tower.bind(inputs[0], as_list(images), None)
        templated = (images is not None or isinstance(given, ChatHistory)) and config.apply_chat_template
        encoded = self._core.encode(given, templated)
        request = self._core.submit(encoded, config)
        self._added.add(request)
        warn_of_unused_parsers([config], "a GenerationHandle")
        metrics = partial(
            request_metrics, request.stats, replace(encoded, pictures=None), started, self._core.load_report
        )
        return GenerationHandle(request, config.num_return_sequences == config.num_beams == 1, metrics)

    def step(self) -> None:
        """One round of scheduling, forward pass and sampling."""
        self._core.engine.step()

    def has_non_finished_requests(self) -> bool:
        return self._core.engine.has_unfinished()

    def generate(self, prompts: Any = None, *arguments: Any, **fields: Any) -> _Results:
        """`generate(prompts, [images,] generation_config=None, streamer=None, **fields)`

        Answer texts, chats or token ids in one batch, with one config for all or one for each.
        `images` has a list of pictures for each prompt, and makes the results `VLMDecodedResults`.
        """
        prepare, streamer, has_images = self._preparation(prompts, arguments, fields)
        if not prepare:
            return []
        run_with_streamer(call := prepare(), streamer)
        return _results(call, streamer, has_images)

    async def agenerate(self, prompts: Any = None, *arguments: Any, **fields: Any) -> _Results:
        """`generate` for asyncio. Concurrent tasks share the batch, and a cancelled one stops within a step."""
        prepare, streamer, has_images = self._preparation(prompts, arguments, fields)
        if not prepare:
            return []
        return _results(await await_with_streamer(self._async_call(prepare), streamer), streamer, has_images)

    def _preparation(
        self, prompts: Any, arguments: Sequence[Any], fields: dict[str, Any]
    ) -> tuple[Callable[[], GenerateCall] | None, Any, bool]:
        """The slow work, for any thread, if there are prompts; the streamer; and whether `images` is given."""
        started, inputs = perf_counter(), _take_inputs(prompts, fields)
        name_arguments(arguments, fields, "streamer")
        images, generation_config, streamer = (
            fields.pop(name, None) for name in ("images", "generation_config", "streamer")
        )
        given = generation_config if isinstance(generation_config, Sequence) else [generation_config] * len(inputs)
        require(len(given) == len(inputs), f"there are {len(inputs)} prompts but {len(given)} configs; give one each")
        if any(request.status == GenerationStatus.RUNNING for request in self._added):
            raise RelumeError("generate cannot run while requests from add_request are unfinished; step to their end")
        if not inputs:
            return None, streamer, False
        configs, chat = [self._core.config_for(config, fields) for config in given], self._chat

        def prepare() -> GenerateCall:
            bound = inputs if images is None else self._with_pictures(inputs, as_list(images), chat)
            call = GenerateCall(self._core, bound, configs, chat, streamer is not None, started)
            self._core.engine.reset_cache_usage()
            return call

        return prepare, streamer, images is not None

    def _with_pictures(self, inputs: list[Input], images: list[Any], chat: ChatHistory | None) -> list[Input]:
        if len(images) != len(inputs):
            raise InputError(f"there are {len(inputs)} prompts but {len(images)} lists of pictures; give one each")
        pairs = zip(inputs, images, strict=True)
        return [self._core.tower.bind(prompt, as_list(pictures), chat) for prompt, pictures in pairs]


def _results(call: GenerateCall, streamer: AsyncStreamer | None, has_images: bool) -> _Results:
    if has_images:
        answers = call.vlm_results()
        for answer, config in zip(answers, call.configs, strict=True):
            add_parsed(answer, config, streamer)
        return answers
    warn_of_unused_parsers(call.configs, "a GenerationResult")
    metrics, extended = call.metrics()
    results: list[Any] = []
    for index, request in enumerate(call.requests):
        outputs, stats = request.results(), request.stats
        result: Any = GenerationResult() if call.is_text else EncodedGenerationResult()
        result.m_request_id, result.m_status, result.reason = index, request.status, request.reason
        result.m_generation_ids = [output.text if call.is_text else output.generated_ids for output in outputs]
        result.m_scores = [output.score for output in outputs]
        result.finish_reasons = [output.finish_reason for output in outputs]
        counts: dict[str, Any] = {"num_input_tokens": stats.prompt_tokens, "num_cached_tokens": stats.cached_tokens}
        result.perf_metrics, result.extended_perf_metrics = replace(metrics, **counts), extended
        results.append(result)
    return results


def _take_inputs(positional: Any, keywords: dict[str, Any]) -> list[Input]:
    """The input has another keyword in each of openvino_genai's overloads."""
    given = [each for each in (positional, *(keywords.pop(name, None) for name in _INPUT_KEYWORDS)) if each is not None]
    if len(given) != 1:
        raise InputError(f"give the input once: by position or as one of {', '.join(_INPUT_KEYWORDS)}")
    return split_inputs(given[0])
