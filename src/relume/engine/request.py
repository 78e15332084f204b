"""A request as its caller sees it. Every method may be called from any thread."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationFinishReason, GenerationStatus


class StepRecord(NamedTuple):
    """A step in which a request got new tokens. The durations are those of the whole step."""

    ended: float
    inference: float
    sampling: float
    tokens: int  # of this request


@dataclass(slots=True)
class RequestStats:
    """Durations are in seconds, and moments are readings of `time.perf_counter`."""

    prompt_tokens: int
    arrived: float = field(default_factory=perf_counter)
    ended: float = 0.0
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    computed_tokens: int = 0  # run through the model, with drafts and what preemption cost
    generated_tokens: int = 0  # over all its sequences
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    inference: float = 0.0  # of all the steps that it took part in
    drafting: float = 0.0
    vision: float = 0.0  # scaling pictures and running the tower
    encoded_tiles: int = 0  # those that no cache had
    detokenization: float = 0.0
    grammar_compile: float | None = None
    steps: list[StepRecord] = field(default_factory=list)


class _Ending(NamedTuple):
    status: GenerationStatus
    finish_reason: GenerationFinishReason  # for the sequences that it cuts short
    reason: str


class Request:
    """Outputs are keyed by sample index or, for beams, by rank. Samples arrive as they grow, beams at the end."""

    def __init__(self, stats: RequestStats, sequences: int, on_end: Callable[["Request"], None]) -> None:
        self.stats = stats
        self.done = False  # the engine has let go of it, so its outputs and stats are final
        self.outgrew_cache = False  # if so it is IGNORED, and a shorter one may succeed
        self.vector: NDArray[np.float32] | None = None  # the result of pooling, in place of any outputs
        self._sequences, self._on_end = sequences, on_end
        self._endings: list[_Ending] = []  # the first counts, so ending needs no lock
        self._pieces: list[tuple[int, GenerationOutput]] = []
        self._read = 0
        self._changed = threading.Condition()

    @property
    def status(self) -> GenerationStatus:
        return self._endings[0].status if self._endings else GenerationStatus.RUNNING

    @property
    def reason(self) -> str:
        """One line on why it is IGNORED: it outgrew the KV cache, or it failed."""
        return self._endings[0].reason if self._endings else ""

    @property
    def finish_reason(self) -> GenerationFinishReason:
        """That of the sequences which were cut short."""
        return self._endings[0].finish_reason if self._endings else GenerationFinishReason.NONE

    def stop(self, finish_reason: GenerationFinishReason = GenerationFinishReason.STOP) -> None:
        """Set the status at once. The next `step` or `settle` frees the blocks and adds what was held back.

        Takes no lock, so a finaliser may call it. Does nothing to a request that has ended.
        """
        self.end(GenerationStatus.STOP, finish_reason)

    def cancel(self) -> None:
        """As `stop`, with another status and no finish reason."""
        self.end(GenerationStatus.CANCEL)

    def can_read(self) -> bool:
        return self._read < len(self._pieces)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until there is something to read or the request is done; false on a timeout."""
        with self._changed:
            return self._changed.wait_for(lambda: self.done or self.can_read(), timeout)

    def wait_until_done(self, timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.done, timeout)

    def read(self) -> dict[int, GenerationOutput]:
        """What is new since the last read, without blocking. The pieces of a sequence join to its whole."""
        with self._changed:
            pieces = self._pieces[self._read :]
            self._read += len(pieces)
        return _join(pieces)

    def results(self) -> list[GenerationOutput]:
        """All output so far, read or not, best first: `num_return_sequences` items, which may be empty."""
        outputs = _join(self._pieces[:])
        ranked = [outputs[index] for index in sorted(outputs, key=lambda index: (-outputs[index].score, index))]
        # A grammar may leave beam search too few answers, and the empty ones must not outscore those.
        missing, score = self._sequences - len(ranked), -math.inf if ranked else 0.0
        return ranked + [GenerationOutput(score=score, finish_reason=self.finish_reason) for _ in range(missing)]

    # The engine's side.

    def end(
        self,
        status: GenerationStatus,
        finish_reason: GenerationFinishReason = GenerationFinishReason.NONE,
        reason: str = "",
    ) -> None:
        if not self._endings:
            self._endings.append(_Ending(status, finish_reason, reason))
            self._on_end(self)

    def publish(self, outputs: Mapping[int, GenerationOutput], done: bool = False) -> None:
        with self._changed:
            self._pieces += outputs.items()
            self.done |= done
            self._changed.notify_all()

    def after_fork(self) -> None:
        self._changed = threading.Condition()


def _join(pieces: Iterable[tuple[int, GenerationOutput]]) -> dict[int, GenerationOutput]:
    outputs: dict[int, GenerationOutput] = {}
    texts: dict[int, list[str]] = {}
    for index, piece in pieces:
        whole = outputs.get(index) or outputs.setdefault(index, GenerationOutput())
        whole.generated_ids += piece.generated_ids
        whole.generated_log_probs += piece.generated_log_probs
        whole.top_log_probs += piece.top_log_probs
        texts.setdefault(index, []).append(piece.text)
        whole.score, whole.finish_reason, whole.stop_string = piece.score, piece.finish_reason, piece.stop_string
    for index, whole in outputs.items():
        whole.text = "".join(texts[index])
    return outputs
