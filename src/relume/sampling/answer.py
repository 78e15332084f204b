"""One generated sequence: its tokens and text, what may come next and when it ends."""

import copy
from bisect import bisect_left
from time import perf_counter

import numpy as np

from relume.sampling.grammar import Grammar
from relume.sampling.logits import Logits
from relume.sampling.rules import Rules
from relume.text.incremental import IncrementalDecoder
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationFinishReason as Reason


class Answer:
    """Text, and the tokens that spell it, are held back for as long as a stop string could still remove them."""

    def __init__(self, rules: Rules, decoder: IncrementalDecoder | None, grammar: Grammar | None) -> None:
        self.rules, self._decoder, self.grammar = rules, decoder, grammar
        self.tokens: list[int] = []
        self.finish_reason = Reason.NONE
        self.decode_seconds = 0.0
        self._echo: GenerationOutput | None = None
        self._log_probs: list[float] = []
        self._alternatives: list[dict[int, float]] = []
        self._text_starts: list[int] = []  # for each token, how much text came before it
        self._length = self._settled_length = 0  # of all the text, and of that which nothing can remove
        self._untaken_text: list[str] = []
        self._held_blanks: list[str] = []  # a stop string would trim them, but can no longer begin in them
        self._held_text = self._stop_string = ""
        self._settled = self._taken = 0  # tokens
        self._score = 0.0

    def copy(self) -> "Answer":
        other = copy.copy(self)
        lists = ("tokens", "_log_probs", "_alternatives", "_text_starts", "_untaken_text", "_held_blanks")
        for name in (*lists, "_decoder", "grammar"):
            if (value := getattr(self, name)) is not None:
                setattr(other, name, value.copy())
        return other

    def echo(self, log_probs: list[float], alternatives: list[dict[int, float]]) -> None:
        """Put the prompt, with these values, before the output."""
        prompt = self.rules.prompt
        text = "".join(map(self._decoder.push, prompt)) if self._decoder else ""
        self._echo = GenerationOutput(prompt, log_probs, top_log_probs=alternatives, text=text)

    @property
    def restricted(self) -> bool:
        """Whether `restrict` may change a row, now or later."""
        rules = self.rules
        too_short = len(self.tokens) < rules.config.min_new_tokens
        return bool((too_short and rules.stop_ids) or self.grammar or len(rules.biases))

    def restrict(self, row: Logits) -> None:
        """Apply min_new_tokens, the grammar and logit_bias."""
        rules = self.rules
        if len(self.tokens) < rules.config.min_new_tokens:
            row[rules.stop_ids] = -np.inf
        if self.grammar:
            self.grammar.mask(row, rules.stop_ids)
        if len(rules.biases):
            row[rules.biased_ids] += rules.biases

    def append(self, token: int, log_prob: float, alternatives: dict[int, float] | None = None) -> None:
        rules = self.rules
        self.tokens.append(token)
        self._log_probs.append(log_prob)
        if alternatives is not None:
            self._alternatives.append(alternatives)
        if not rules.stop_strings:
            self._settled += 1
        if self._decoder:
            started = perf_counter()
            self._text_starts.append(self._length)
            self._add_text(self._decoder.push(token))
            self.decode_seconds += perf_counter() - started
            if self.finish_reason:
                return
        if token in rules.stop_ids or (self.grammar and self._completes(self.grammar, token)):
            self.finish(Reason.STOP)
        elif len(self.tokens) == rules.budget:
            self.finish(Reason.LENGTH)

    def finish(self, reason: Reason) -> None:
        """Let go of all that is held back."""
        if self._decoder and not self.finish_reason:
            self._add_text(self._decoder.flush())
        if not self.finish_reason:
            self._settle_text(len(self._held_text))
            self._settled, self.finish_reason = len(self.tokens), reason

    def take(self) -> GenerationOutput | None:
        """What has become certain since the last call, if anything has."""
        new = slice(self._taken, self._settled)
        if self._taken == self._settled and not (self._untaken_text or self._echo or self.finish_reason):
            return None
        tokens, log_probs, alternatives = self.tokens[new], self._log_probs[new], self._alternatives[new]
        for log_prob in log_probs:
            self._score += log_prob
        text, self._untaken_text, self._taken = "".join(self._untaken_text), [], self._settled
        if echo := self._echo:
            tokens, log_probs = echo.generated_ids + tokens, echo.generated_log_probs + log_probs
            alternatives, text, self._echo = echo.top_log_probs + alternatives, echo.text + text, None
        reason, stop_string = self.finish_reason, self._stop_string
        return GenerationOutput(tokens, log_probs, self._score, reason, alternatives, text, stop_string)

    def _completes(self, grammar: Grammar, token: int) -> bool:
        """Whether `token` ends the grammar at a point where no stop id can follow to say so."""
        grammar.advance(token)
        return grammar.exhausted and (not self.rules.stop_ids or len(self.tokens) < self.rules.config.min_new_tokens)

    def _add_text(self, text: str) -> None:
        self._held_text += text
        self._length += len(text)
        if not self.rules.stop_strings:
            self._settle_text(len(self._held_text))
            return
        length, matched = self.rules.stop_strings.scan(self._held_text)
        self._settle_text(length)
        self._settled = bisect_left(self._text_starts, self._settled_length)
        if matched:
            self.finish_reason, self._stop_string = Reason.STOP, matched
        elif (excess := len(self._held_text) - self.rules.stop_strings.longest) > 0:  # or each token would scan them
            self._held_blanks.append(self._held_text[:excess])
            self._held_text = self._held_text[excess:]

    def _settle_text(self, length: int) -> None:
        if length:
            self._untaken_text += [*self._held_blanks, self._held_text[:length]]
            self._held_blanks, self._held_text = [], self._held_text[length:]
            self._settled_length = self._length - len(self._held_text)
