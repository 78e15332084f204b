"""The caller's hold on a request in a ContinuousBatchingPipeline."""

from collections.abc import Callable

from relume.engine.request import Request
from relume.types.errors import RelumeError
from relume.types.metrics import PerfMetrics, VLMPerfMetrics
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationFinishReason, GenerationStatus


class GenerationHandle:
    """May be used from any thread. Losing the last reference to it stops its request."""

    def __init__(self, request: Request, single: bool, metrics: Callable[[], VLMPerfMetrics]) -> None:
        self._request, self._metrics = request, metrics
        self._single = single  # several sequences arrive once, complete, at the end
        self._dropped = False  # by this handle; what the pipeline cut short can still be read

    def get_status(self) -> GenerationStatus:
        return self._request.status

    def get_reason(self) -> str:
        """Why the status is IGNORED, or else nothing."""
        return self._request.reason

    def can_read(self) -> bool:
        return not self._dropped and (self._single or self._request.done) and self._request.can_read()

    def read(self) -> dict[int, GenerationOutput]:
        """What is new, by sequence. Blocks until another thread's `step` makes something or ends the request."""
        return self._read_after(self._request.wait if self._single else self._request.wait_until_done)

    def read_all(self) -> list[GenerationOutput]:
        """All that is unread, best first. Blocks until the request ends."""
        outputs = self._read_after(self._request.wait_until_done)
        ranked = [outputs[index] for index in sorted(outputs, key=lambda index: (-outputs[index].score, index))]
        return [output for output in ranked if output.generated_ids or output.text or output.finish_reason]

    def stop(self, finish_reason: GenerationFinishReason = GenerationFinishReason.STOP) -> None:
        """End the request and give up its unread output. The next step frees its memory."""
        self._dropped |= self._request.status == GenerationStatus.RUNNING
        self._request.stop(finish_reason)

    def cancel(self) -> None:
        self._dropped |= self._request.status == GenerationStatus.RUNNING
        self._request.cancel()

    drop = stop

    def get_perf_metrics(self) -> PerfMetrics:
        return self.get_vlm_perf_metrics()

    def get_vlm_perf_metrics(self) -> VLMPerfMetrics:
        if self._request.status == GenerationStatus.RUNNING:
            raise RelumeError("a request has metrics only when it has ended; step until it has")
        return self._metrics()

    def __del__(self) -> None:
        self._request.stop()

    def _read_after(self, wait: Callable[[], bool]) -> dict[int, GenerationOutput]:
        if self._dropped:
            raise RelumeError("this request was stopped or cancelled; read its output before ending it")
        wait()
        return self._request.read()
