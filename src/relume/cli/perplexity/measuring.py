"""How well a model predicts a text, and how far its predictions are from a reference's."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from relume.engine.scorer import Scorer
from relume.loading.model import LoadedModel
from relume.sampling.logits import Logits, best_token, log_softmax


@dataclass
class Mean:
    """A running mean and its standard error, by Welford's method."""

    count: int = 0
    value: float = 0.0
    _squares: float = 0.0

    def add(self, sample: float) -> None:
        self.count += 1
        step = sample - self.value
        self.value += step / self.count
        self._squares += step * (sample - self.value)

    @property
    def error(self) -> float:
        return math.sqrt(self._squares / (self.count - 1) / self.count)


@dataclass
class Scores:
    """Means over the tokens, in nats. Without a reference, only `loss` has any."""

    loss: Mean = field(default_factory=Mean)
    reference_loss: Mean = field(default_factory=Mean)
    extra_loss: Mean = field(default_factory=Mean)  # token by token, so the text's own ups and downs cancel
    divergence: Mean = field(default_factory=Mean)
    same_top: Mean = field(default_factory=Mean)

    def add(self, token: int, row: Logits, reference: Logits | None = None) -> None:
        ours = log_softmax(row)
        self.loss.add(-float(ours[token]))
        if reference is None:
            return
        theirs = log_softmax(reference)
        self.reference_loss.add(-float(theirs[token]))
        self.extra_loss.add(float(theirs[token] - ours[token]))
        if len(ours) != len(theirs):  # one vocabulary is padded further
            shared = min(len(ours), len(theirs))
            ours, theirs = log_softmax(row[:shared]), log_softmax(reference[:shared])
        self.divergence.add(float((np.exp(theirs) * (theirs - ours)).sum()))
        self.same_top.add(best_token(ours) == best_token(theirs))


@dataclass(frozen=True)
class Windows:
    """A text's tokens in windows of `size`, each of which starts in the middle of the one before."""

    tokens: Sequence[int]
    size: int
    first: int  # the first token that is scored: 1 if nothing comes before the text

    @property
    def scored(self) -> int:
        return len(self.tokens) - self.first

    def __iter__(self) -> Iterator[tuple[list[int], int]]:
        """Each window, and how many of its last tokens no earlier one has scored."""
        start, done = 0, self.first
        while done < len(self.tokens):
            window = list(self.tokens[start : start + self.size])
            yield window, start + len(window) - done
            start, done = start + self.size // 2, start + len(window)


def measure(
    models: Sequence[LoadedModel], openings: Sequence[list[int]], windows: Windows, advance: Callable[[], None]
) -> Scores:
    """`models` is one, or one and its reference. Each reads its opening before each window."""
    scores = Scores()
    predictions = [_predict(model, opening, windows) for model, opening in zip(models, openings, strict=True)]
    for token, *rows in zip(windows.tokens[windows.first :], *predictions, strict=True):
        scores.add(token, *rows)
        advance()
    return scores


def _predict(model: LoadedModel, opening: list[int], windows: Windows) -> Iterator[Logits]:
    with closing(Scorer(model)) as scorer:
        for window, scored in windows:
            yield from scorer.logits(opening + window[:-1], scored)
