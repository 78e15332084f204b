"""Greedy decoding and sampling."""

import math
from collections import Counter, deque

import numpy as np

from relume.backends.backend import Draw, Drawn
from relume.sampling.answer import Answer
from relume.sampling.draw import draw, safe_temperature, uniform
from relume.sampling.logits import Logits, best_token, likeliest, log_softmax


class _Window:
    """The last tokens of a sequence, and how often each is among them."""

    def __init__(self, prompt: list[int], size: int) -> None:
        self._tokens, self._size = deque(prompt[max(0, len(prompt) - size) :]), size
        self.counts = Counter(self._tokens)

    def add(self, token: int) -> None:
        self._tokens.append(token)
        self.counts[token] += 1
        if len(self._tokens) > self._size:
            self.counts[oldest := self._tokens.popleft()] -= 1
            if not self.counts[oldest]:
                del self.counts[oldest]


class Sampler:
    """Extends one answer. `index` tells the samples of a request apart."""

    def __init__(self, answer: Answer, index: int) -> None:
        self.answer, self.index = answer, index
        self._config = config = answer.rules.config
        self._seen = _Window(answer.rules.prompt, config.repetition_window) if config.repetition_penalty != 1 else None
        self._counts = Counter[int]() if config.presence_penalty or config.frequency_penalty else None

    def plain_draw(self, ahead: int) -> Draw | None:
        """How to choose the token `ahead` places after the next, unless that takes more than its logits."""
        config = self._config
        if config.logprobs or self._seen is not None or self._counts is not None or self.answer.restricted:
            return None
        if not config.do_sample:
            return Draw()
        point = uniform(config.rng_seed, self.index, len(self.answer.tokens) + ahead)
        return Draw(safe_temperature(config), config.top_k, config.top_p, config.min_p, point)

    def guess(self, row: Logits, ahead: int) -> int | None:
        """What a draft's logits would make of the token `ahead` places after the next. Overwrites `row`.

        It draws with the number that the real choice will use, so a draft that knows the odds also knows the token.
        """
        config, rules = self._config, self.answer.rules
        row[rules.biased_ids] += rules.biases
        self._penalise(row)
        if not math.isfinite(row[best := int(row.argmax())]):
            return None
        if not config.do_sample:
            return best
        return draw(row, config, uniform(config.rng_seed, self.index, len(self.answer.tokens) + ahead))[0]

    def choose(self, row: Logits | Drawn) -> int:
        """Add the next token to the answer and return it. Overwrites `row`."""
        config, answer = self._config, self.answer
        if isinstance(row, Drawn):
            answer.append(row.token, row.log_prob)
            return row.token
        raw = log_softmax(row) if config.logprobs else None
        answer.restrict(row)
        self._penalise(row)
        if config.do_sample:
            token, log_prob = draw(row, config, uniform(config.rng_seed, self.index, len(answer.tokens)))
        else:
            token, log_prob = best_token(row), 0.0
        if self._seen is not None:
            self._seen.add(token)
        if self._counts is not None:
            self._counts[token] += 1
        if raw is None:
            answer.append(token, log_prob)
        else:
            answer.append(token, float(raw[token]), likeliest(raw, config.logprobs))
        return token

    def _penalise(self, row: Logits) -> None:
        config = self._config
        if self._seen is not None:
            ids = np.fromiter(self._seen.counts, np.intp, len(self._seen.counts))
            logits = row[ids]
            row[ids] = np.where(logits >= 0, logits / config.repetition_penalty, logits * config.repetition_penalty)
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            row[np.fromiter(self._counts, np.intp)] -= config.presence_penalty + config.frequency_penalty * counts
