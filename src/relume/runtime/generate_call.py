"""One call of `generate` or `stream`: its requests, from their prompts to their ends."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from time import perf_counter

from relume.engine.pictures import Tile
from relume.engine.request import Request
from relume.prompts.inputs import Input
from relume.runtime.core import Core
from relume.runtime.timings import perf_metrics, speculation_metrics, vlm_metrics
from relume.types.abandonment import stop_if_abandoned
from relume.types.chat_history import ChatHistory, Message
from relume.types.errors import InputError, RelumeError
from relume.types.generation_config import GenerationConfig
from relume.types.metrics import PerfMetrics, SDPerModelsPerfMetrics
from relume.types.results import GenerationOutput, VLMDecodedResults
from relume.types.settings import require
from relume.types.statuses import GenerationFinishReason, GenerationStatus, StreamingStatus

_STOP_REASONS = {
    StreamingStatus.STOP: GenerationFinishReason.STOP,
    StreamingStatus.TOOL_CALL_STOP: GenerationFinishReason.TOOL_CALL,
}


class GenerateCall:
    """The caller's thread steps the engine, so calls from several threads share a batch."""

    def __init__(
        self,
        core: Core,
        inputs: Sequence[Input],
        configs: Sequence[GenerationConfig],
        chat: ChatHistory | None,
        streaming: bool,
        started: float | None = None,
    ) -> None:
        """`chat` is the open chat, if any: the input is its next question, and the turn is added when it ends."""
        self._started = started or perf_counter()
        self._core, self.configs, self.streaming = core, configs, streaming
        self._chat = None if isinstance(inputs[0], ChatHistory) else chat
        self._cancelled = False
        self.requests: list[Request] = []
        self.is_text = not isinstance(inputs[0], list)
        if streaming:
            one = len(inputs) == configs[0].num_return_sequences == configs[0].num_beams == 1
            require(one, "streaming needs one prompt, one returned sequence and no beams")
        if self._chat is None:
            self._prompts = []
            for each, config in zip(inputs, configs, strict=True):
                stop_if_abandoned()
                self._prompts.append(core.encode(each, config.apply_chat_template))
            return
        if len(inputs) > 1 or not self.is_text:
            raise InputError("a chat takes one text a call; use finish_chat() before other inputs")
        require(not configs[0].echo, "echo would put the whole chat into its next turn; use finish_chat() first")
        self._question, self._chat_length = {"role": "user", "content": inputs[0]}, len(self._chat)
        self._prompts = [core.encode(ChatHistory([*self._chat, self._question]), templated=True)]

    def run(
        self,
        on_output: Callable[[GenerationOutput], StreamingStatus] | None = None,
        on_end: Callable[[], None] | None = None,
    ) -> None:
        """Run the requests to their ends. `on_output` is given what is new if streaming, and may end them early."""
        with closing(self.outputs()) as outputs:
            try:
                for output in outputs:
                    if on_output:
                        self._obey(on_output(output))
            except BaseException:
                self._obey(StreamingStatus.CANCEL)
                raise
            finally:
                if on_end:
                    on_end()

    def text_pieces(self) -> Generator[str, None, None]:
        with closing(self.outputs()) as outputs:
            yield from (output.text for output in outputs if output.text)
        self.raise_if_ignored()

    def outputs(self) -> Generator[GenerationOutput, None, None]:
        """Run the requests, yielding what is new if streaming. Closing it early stops them; an error cancels them."""
        try:
            self.submit()
            if self._core.progress and any(prompt.pictures for prompt in self._prompts):
                self._read_pictures_with_bar()
            for request in self.requests:
                while not request.done or (self.streaming and request.can_read()):
                    self._advance(request)
                    if self.streaming:
                        yield from request.read().values()
        except GeneratorExit:
            self.requests[0].stop()  # takes no lock: the garbage collector may be closing this from within a step
            raise
        except BaseException:
            self._obey(StreamingStatus.CANCEL)
            raise
        finally:
            self.end_turn()

    def submit(self) -> None:
        text, caller = self.is_text or self.streaming, object()
        for prompt, config in zip(self._prompts, self.configs, strict=True):
            stop_if_abandoned()
            self.requests.append(self._core.submit(prompt, config, text, caller))

    def end_early(self, status: StreamingStatus) -> None:
        """Takes no lock. The next step, or `settle`, frees the blocks."""
        if status == StreamingStatus.CANCEL:
            self._cancelled = True
        for request in self.requests:
            if self._cancelled:
                request.cancel()
            else:
                request.stop(_STOP_REASONS[status])

    def end_turn(self) -> None:
        # A chat that has grown meanwhile went on without this turn.
        if self._chat is None or self._cancelled or len(self._chat) != self._chat_length:
            return
        if self.requests[0].status in (GenerationStatus.FINISHED, GenerationStatus.STOP):
            self._chat.append(self._question)
            self._chat.append(self.as_message(self.requests[0].results()[0].text))

    def as_message(self, answer: str) -> Message:
        """The answer to the first prompt, or its beginning, as the next turn of the chat."""
        if self.configs[0].structured_output_config:  # it holds from the first token, and so leaves no thought
            return {"role": "assistant", "content": answer}
        return self._core.answer_format.as_message(self._prompts[0].tokens, answer)

    def raise_if_ignored(self) -> None:
        for index, request in enumerate(self.requests):
            if request.status == GenerationStatus.IGNORED:
                raise RelumeError(f"prompt {index}: {request.reason}" if len(self.requests) > 1 else request.reason)

    def metrics(self) -> tuple[PerfMetrics, SDPerModelsPerfMetrics | None]:
        stats, draft_report = [request.stats for request in self.requests], self._core.draft_report
        main = perf_metrics(stats, self._prompts, self._started, self._core.load_report)
        return main, speculation_metrics(stats, main, draft_report) if draft_report else None

    def vlm_results(self) -> list[VLMDecodedResults]:
        """One for each prompt. They share the timings of the whole call."""
        self.raise_if_ignored()
        main, extended = self.metrics()
        metrics = vlm_metrics(main, [request.stats for request in self.requests], self._prompts, self._started)
        results = []
        for request in self.requests:
            outputs, stats = request.results(), request.stats
            own = replace(metrics, num_input_tokens=stats.prompt_tokens, num_cached_tokens=stats.cached_tokens)
            texts, scores = [output.text for output in outputs], [output.score for output in outputs]
            results.append(VLMDecodedResults(texts, scores, [each.finish_reason for each in outputs], own, extended))
        return results

    def _read_pictures_with_bar(self) -> None:
        from relume.runtime.progress import tile_bar

        pairs = zip(self._prompts, self.requests, strict=True)
        tiles = [(tile, request) for prompt, request in pairs if prompt.pictures for tile in prompt.pictures.tiles]
        with tile_bar(len(tiles)) as show:
            while left := [request for tile, request in tiles if _awaits(request, tile)]:
                show(len(tiles) - len(left))
                self._advance(left[0])

    def _advance(self, request: Request) -> None:
        try:
            if not request.done:
                self._core.engine.step()
        except RelumeError:
            if not request.done:  # or else another thread has just closed the pipeline, which ends the request
                raise

    def _obey(self, status: StreamingStatus) -> None:
        if status != StreamingStatus.RUNNING:
            self.end_early(status)
            self._core.engine.settle()


def _awaits(request: Request, tile: Tile) -> bool:
    stats = request.stats
    return tile.rows is None and tile.end > stats.cached_tokens and not (request.done or stats.generated_tokens)
