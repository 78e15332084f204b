"""A generating request, from its admission to its last byte."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from relume.engine.submission import Submission
from relume.runtime.core import Core
from relume.server.door import client_left
from relume.server.errors import ApiError, as_api_error
from relume.server.stepper import Stepper, Ticket
from relume.server.task import Choice, Task, choose_seed
from relume.server.wire import END_OF_STREAM, event, json_response
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationStatus

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


class Reply(Response):
    """Sends nothing before the first token, so that a failure up to then gets its own status.

    Output waits in the engine's request until the client takes it, so a slow reader holds up nobody.
    """

    def __init__(self, core: Core, stepper: Stepper, make_task: Callable[[], Task]) -> None:
        super().__init__()
        self._core, self._stepper, self._make_task = core, stepper, make_task
        self._choices: list[list[Choice]] = []  # by prompt, then by sample
        self._streaming = False  # whether the status has been sent
        self._ticket: Ticket

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._ticket = self._stepper.admit()
        watcher = asyncio.create_task(self._watch(receive))
        try:
            task = await self._stepper.prepare(self._ticket, self._submit)
            head = {"id": f"{task.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time())}
            head["model"] = self._core.name
            if task.body.stream:
                await self._stream(task, head | {"object": task.chunk_object}, send)
            else:
                while not await self._next_change():
                    pass
                response = await asyncio.to_thread(self._whole, head | {"object": task.whole_object})
                await response(scope, receive, send)
        except Exception as error:
            if not self._streaming:
                raise
            failure = as_api_error(error)
            self._stepper.metrics.count_error(failure.status)
            await self._send(send, event(failure.body()), last=True)
        finally:
            watcher.cancel()
            self._ticket.cancel(ApiError("the request has ended"))

    async def _watch(self, receive: Receive) -> None:
        self._ticket.cancel(await client_left(receive))

    def _submit(self) -> Task:
        """Parsing, templates, tokenising and compiling grammars: all that takes time, in a worker thread."""
        task = self._make_task()
        self._ticket.streaming = task.body.stream
        self._choices = [[task.new_choice(prompt) for _ in range(task.body.n)] for prompt in task.prompts]
        for prompt in task.prompts:
            task.config.rng_seed = choose_seed(task.body)
            request = self._core.engine.submit(
                Submission(prompt.tokens, task.config, text=task.decoder.copy(), trim=False, pictures=prompt.pictures)
            )
            self._stepper.follow(self._ticket, request)
        return task

    async def _next_change(self) -> bool:
        """Returns whether all output is there."""
        ticket = self._ticket
        await ticket.changed.wait()
        ticket.changed.clear()
        done = ticket.done  # first, since the engine's thread sets a status before it is done
        if ticket.failure:
            raise ticket.failure
        for request in ticket.requests:
            if request.status == GenerationStatus.IGNORED:
                raise ApiError(request.reason, code="generation_failed")
        return done

    def _read(self) -> list[tuple[int, Choice, GenerationOutput]]:
        return [
            (number * len(choices) + sample, choices[sample], output)
            for number, (request, choices) in enumerate(zip(self._ticket.requests, self._choices, strict=True))
            for sample, output in sorted(request.read().items())
        ]

    def _whole(self, head: dict[str, Any]) -> Response:
        choices = [{"index": index, **choice.whole(output)} for index, choice, output in self._read()]
        return json_response(head | {"choices": choices, "usage": self._usage()})

    async def _stream(self, task: Task, head: dict[str, Any], send: Send) -> None:
        with_usage, done = task.body.stream_options.include_usage, False
        if with_usage:
            head["usage"] = None
        while not done:
            done = await self._next_change()
            pieces = [{"index": index, **piece} for index, choice, new in self._read() for piece in choice.pieces(new)]
            events = [event(head | {"choices": [piece]}) for piece in pieces]
            if done and with_usage:
                events.append(event(head | {"choices": [], "usage": self._usage()}))
            if events or done:
                await self._send(send, b"".join(events), last=done)

    async def _send(self, send: Send, events: bytes, last: bool) -> None:
        if not self._streaming:
            self._streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send({"type": "http.response.body", "body": events + END_OF_STREAM * last, "more_body": not last})

    def _usage(self) -> dict[str, Any]:
        stats = [request.stats for request in self._ticket.requests]
        prompt, generated = sum(each.prompt_tokens for each in stats), sum(each.generated_tokens for each in stats)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in stats)},
        }
