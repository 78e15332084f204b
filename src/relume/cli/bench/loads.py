"""The timed loads, all of random tokens."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from relume.backends.cpu.processor import Processor
from relume.engine.engine import Engine
from relume.engine.request import Request, RequestStats
from relume.engine.submission import Submission
from relume.types.adapters import AdapterConfig
from relume.types.generation_config import GenerationConfig
from relume.types.settings import require

SHORT_PROMPT = 8


@dataclass
class Timing:
    tokens: int = 0
    seconds: float = 0.0
    kernels: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    requests: list[RequestStats] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class Loads:
    def __init__(
        self, engine: Engine, vocab_size: int, adapters: AdapterConfig | None, profiled: Processor | None
    ) -> None:
        self._engine, self._vocab_size, self._adapters, self._profiled = engine, vocab_size, adapters, profiled
        self._random = np.random.default_rng(0)

    def prompt(self, length: int) -> Timing:
        timing = self._time(self._submit([self._tokens(length)], 1))
        timing.tokens = _computed(timing.requests)
        return timing

    def decoding(self, sequences: int, steps: int) -> Timing:
        """From when all prompts are computed."""
        requests = self._submit([self._tokens(SHORT_PROMPT) for _ in range(sequences)], steps + 1)
        while not all(request.stats.generated_tokens or request.done for request in requests):
            self._engine.step()
        before = _computed([request.stats for request in requests])
        timing = self._time(requests)
        timing.tokens = _computed(timing.requests) - before
        return timing

    def clients(self, count: int, shared_length: int, new_tokens: int) -> Timing:
        """All ask at once, each with its own ending to a prompt that is in no cache yet. Only answers count."""
        shared = self._tokens(shared_length)
        timing = self._time(self._submit([shared + self._tokens(SHORT_PROMPT) for _ in range(count)], new_tokens))
        timing.tokens = sum(stats.generated_tokens for stats in timing.requests)
        return timing

    def _tokens(self, count: int) -> list[int]:
        tokens: list[int] = self._random.integers(self._vocab_size, size=count).tolist()
        return tokens

    def _submit(self, prompts: list[list[int]], new_tokens: int) -> list[Request]:
        config = GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, adapters=self._adapters)
        return [self._engine.submit(Submission(prompt, config, text=False)) for prompt in prompts]

    def _time(self, requests: list[Request]) -> Timing:
        timing = Timing(requests=[request.stats for request in requests])
        if self._profiled:
            self._profiled.kernel_seconds = timing.kernels
        started = perf_counter()
        while self._engine.has_unfinished():
            self._engine.step()
        timing.seconds = perf_counter() - started
        if self._profiled:
            self._profiled.kernel_seconds = None
        for request in requests:
            require(not request.reason, request.reason)
        return timing


def _computed(requests: Sequence[RequestStats]) -> int:
    return sum(stats.computed_tokens for stats in requests)
