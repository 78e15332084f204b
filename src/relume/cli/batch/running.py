"""Answers rows in one continuous batch, and hands them back in their order."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from relume.cli.batch.prompt_template import PromptTemplate
from relume.cli.batch.reading import NO_PICTURES, InputRow
from relume.cli.batch.records import RowResult
from relume.cli.options import ChatOptions
from relume.engine.request import Request
from relume.prompts.inputs import Input
from relume.prompts.prompt import Prompt
from relume.runtime.core import Core
from relume.types.chat_history import ChatHistory
from relume.types.errors import InputError
from relume.types.statuses import GenerationStatus

_WAITING_ROWS = 16  # for each running one: how many finished rows may wait behind a slow one


class Answerer:
    """A row's answer depends on the row alone, so a batch may be cut, resumed or spread in any way."""

    def __init__(
        self,
        core: Core,
        fields: Mapping[str, Any],
        chat: ChatOptions,
        raw: bool,
        template: PromptTemplate | None = None,
    ) -> None:
        self._core, self._chat, self._raw, self._template = core, chat, raw, template
        self._config, self.load_report = core.config_for(None, fields), core.load_report
        core.engine.check(Prompt([0]).submission(self._config))  # a bad schema fails before any row is written

    def answers(self, rows: Iterable[InputRow], concurrency: int) -> Iterator[tuple[InputRow, RowResult]]:
        """Reads only a bounded number of rows ahead."""
        queue: deque[tuple[InputRow, Request | RowResult]] = deque()
        running: list[Request] = []
        for row in rows:
            queue.append((row, started := self._start(row)))
            if isinstance(started, Request):
                running.append(started)
            yield from _finished(queue)
            while len(running) >= concurrency or len(queue) >= concurrency * _WAITING_ROWS:
                self._core.engine.step()
                running = [request for request in running if not request.done]
                yield from _finished(queue)
        while queue:
            self._core.engine.step()
            yield from _finished(queue)

    def _start(self, row: InputRow) -> Request | RowResult:
        if row.prompt is None:
            return RowResult(error=row.error)
        config = self._config.copy()
        config.rng_seed = (config.rng_seed + row.number - 1) % 2**64  # equal prompts get their own draws
        try:
            prompt = self._core.encode(self._with_pictures(self._input(row), row), templated=not self._raw)
            return self._core.submit(prompt, config)
        except InputError as error:
            return RowResult(error=str(error))

    def _with_pictures(self, prompt: Input, row: InputRow) -> Input:
        try:
            return self._core.tower.bind(prompt, row.image_paths, None) if row.images else prompt
        except InputError as error:  # the column may be called "image" by chance
            raise InputError(f"{error} ({NO_PICTURES})") from error

    def _input(self, row: InputRow) -> str | ChatHistory:
        if not (prompt := row.prompt):
            raise InputError("the prompt is empty")
        tokenizer = self._core.tokenizer
        if self._template and (self._raw or not tokenizer.chat_template):  # it may spell control tokens; cells may not
            return self._template.fill({key: tokenizer.escape_control_tokens(row.filling[key]) for key in row.filling})
        if self._template and row.images:  # in parts, so that nothing in a cell is a picture's tag
            places = [{"type": "image"} for _ in row.images]
            prompt = [{"role": "user", "content": [*places, {"type": "text", "text": prompt}]}]
        if isinstance(prompt, str) and not self._chat.given:
            return prompt
        if self._raw:
            raise InputError("messages need the chat template; leave out --raw")
        return self._chat.history(prompt)


def _finished(queue: deque[tuple[InputRow, Request | RowResult]]) -> Iterator[tuple[InputRow, RowResult]]:
    while queue and (isinstance(queue[0][1], RowResult) or queue[0][1].done):
        row, outcome = queue.popleft()
        yield row, outcome if isinstance(outcome, RowResult) else _answer(outcome)


def _answer(request: Request) -> RowResult:
    output, counts = request.results()[0], (request.stats.prompt_tokens, request.stats.generated_tokens)
    if request.status == GenerationStatus.FINISHED:
        return RowResult(output.text, output.finish_reason.name.lower(), *counts)
    return RowResult(output.text or None, None, *counts, error=request.reason)
