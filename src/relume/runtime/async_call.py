"""One call of `agenerate` or `astream`: a `GenerateCall` that workers prepare and a `Stepper` advances."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import copy_context
from typing import Self

from relume.engine.request import Request
from relume.runtime.core import Core
from relume.runtime.generate_call import GenerateCall
from relume.runtime.workers import Workers
from relume.text.codec import letting_threads_run
from relume.types.abandonment import run_unless_abandoned, stop_if_abandoned
from relume.types.results import GenerationOutput
from relume.types.statuses import StreamingStatus

# Apart, so that grammars, which may take seconds, hold up no plain prompt.
_PROMPT_WORKERS, _GRAMMAR_WORKERS = Workers("relume-prompts", 4), Workers("relume-grammars", 4)


class AsyncCall:
    """Three threads meet here: the task's, which waits and reads; a worker, which encodes and submits the prompts; and
    the stepper, which advances them and resolves the task's waiter. `async with` starts it, and cancels it on an error.
    """

    def __init__(self, core: Core, prepare: Callable[[], GenerateCall]) -> None:
        self._engine, self._stepper, self._prepare = core.engine, core.stepper, prepare
        self._call: GenerateCall | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._roused: asyncio.Future[None] | None = None  # the last waiter that the stepper has answered
        self._error: BaseException | None = None
        self._submitted = False  # the workers are done, and the engine has all the requests
        self._ending = False  # it was stopped or cancelled, so it needs no more steps
        self._cancelled = False

    # The task's side.

    async def run(self, on_output: Callable[[GenerationOutput], Awaitable[StreamingStatus]] | None) -> GenerateCall:
        """As `GenerateCall.run`. Returns the call, for its results."""
        async with self:
            while output := await self.next_output():
                if on_output:
                    self._obey(await on_output(output))
        return self.end_turn()

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._stepper.follow(self)
        try:
            self._hand_to(_PROMPT_WORKERS, self._encode)
        except BaseException:
            self.cancel()
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind:
            self.cancel()
            if kind is not GeneratorExit:  # a task that is being destroyed can await nothing
                await self.wait_until_ended()

    async def next_output(self) -> GenerationOutput | None:
        """None at the end."""
        await self._wait_for_news()
        if self._error:
            raise self._error
        return self.requests[0].read()[0] if self._can_read() else None

    async def _wait_for_news(self) -> None:
        waiter = self._waiter = asyncio.get_running_loop().create_future()
        if self._has_news():  # asked second, so that the stepper sees the waiter or this sees the news
            self._waiter = None
            await asyncio.sleep(0)  # a slow reader, who always has news, must let other tasks run
        else:
            self._stepper.wake()
            await waiter

    async def wait_until_ended(self) -> None:
        """For the running step, after which the blocks are free. A worker that is still busy frees its own."""
        if self._submitted and not self.is_over():
            self._stepper.follow(self)  # a fork or a halt has made it let go of this call
            await self._wait_for_news()

    def end_turn(self) -> GenerateCall:
        assert self._call
        self._call.end_turn()
        return self._call

    def stop(self) -> None:
        """A chat keeps the turn, which `cancel` forgets. Takes no lock, and may run in any thread."""
        if self._submitted:
            self._obey(StreamingStatus.STOP)
            self.end_turn()
        else:
            self.cancel()

    def _obey(self, status: StreamingStatus) -> None:
        if status == StreamingStatus.RUNNING:
            return
        if status == StreamingStatus.CANCEL:
            self._cancelled = True
        if self._call:
            self._call.end_early(status)
        self._ending = True
        self._stepper.wake()

    # The workers' side.

    def _hand_to(self, workers: Workers, stage: Callable[[], None]) -> None:
        context = copy_context()
        workers.start(lambda: context.run(self._work, stage))

    def _work(self, stage: Callable[[], None]) -> None:
        try:
            if not self.is_abandoned():
                run_unless_abandoned(stage, self.is_abandoned)
        except BaseException as error:  # a panic in a Rust library is no Exception
            self.fail(error)
            if self.requests:  # the stepper may have let go of this call before they came
                self._engine.settle()
        self._stepper.wake()

    def _encode(self) -> None:
        with letting_threads_run():
            self._call = self._prepare()
        if any(config.structured_output_config for config in self._call.configs):
            self._hand_to(_GRAMMAR_WORKERS, self._submit)
        else:
            self._submit()

    def _submit(self) -> None:
        assert self._call
        self._call.submit()
        stop_if_abandoned()  # a cancel may have missed the last request
        self._submitted = True

    # The stepper's side.

    @property
    def requests(self) -> Sequence[Request]:
        return self._call.requests if self._call else ()

    def is_abandoned(self) -> bool:
        waiter = self._waiter  # it is cancelled at once, while its task hears of it only in the loop's next round
        return self._cancelled or bool((waiter and waiter.cancelled()) or (self._loop and self._loop.is_closed()))

    def is_over(self) -> bool:
        return (self._submitted or self._cancelled) and all(request.done for request in self.requests)

    def needs_settling(self) -> bool:
        return self._ending and not self.is_over()

    def needs_a_step(self) -> bool:
        waiter = self._waiter
        is_awaited = waiter is not None and waiter is not self._roused and waiter.get_loop().is_running()
        return is_awaited and self._submitted and not self._ending

    def take_waiter_with_news(self) -> asyncio.Future[None] | None:
        waiter = self._waiter
        if waiter is None or waiter is self._roused or not self._has_news():
            return None
        self._roused = waiter
        return waiter

    def cancel(self) -> None:
        self._obey(StreamingStatus.CANCEL)

    def fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self.cancel()

    def _has_news(self) -> bool:
        return self.is_over() or (self._can_read() and not self._ending)

    def _can_read(self) -> bool:
        return bool(self._call and self._call.streaming and self._submitted and self.requests[0].can_read())
