"""Structured output: which tokens a JSON schema, regular expression or grammar allows next."""

import copy
import os
import re
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from time import thread_time
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from relume.sampling.logits import Logits
from relume.sampling.structure import limits
from relume.sampling.structure.digits import end_long_number, extend_tail
from relume.sampling.structure.stacks import on_stack
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ConfigError, StructureError
from relume.types.structured_output import StructuredOutputConfig

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from relume.sampling.structure.source import Source

# For each byte of a bit mask, what to add to its eight logits.
_BYTE_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)
_KEPT_GRAMMARS = 16
_FADING = 1 / 4
_Result = TypeVar("_Result")


def _one_line(message: object) -> str:
    """Without the excerpt of the grammar that llguidance adds. The cause may come after a long quotation."""
    line = " ".join(re.split(r"\n *\d+ \|", str(message))[0].replace("<non-verbose/>", "").split())
    return line if len(line) <= 400 else f"{line[:200]} ... {line[-195:]}"


class _Allowance:
    """The CPU time that one request's grammar may take in the engine's steps, where all others wait for it."""

    def __init__(self) -> None:
        self._spare = limits.SPARE_MASK_SECONDS
        self.recent = 0.0  # a token's cost, as a fading mean: one may pay for lexer states that the next finds ready

    def earn(self) -> None:
        self.recent *= 1 - _FADING
        self._spare = min(self._spare + limits.MASK_SECONDS, limits.SPARE_MASK_SECONDS)

    def spend(self, work: Callable[[], _Result]) -> _Result:
        started = thread_time()
        result = work()
        seconds = thread_time() - started
        self._spare -= seconds
        self.recent += _FADING * seconds
        if self._spare < 0:
            raise ConfigError(
                f"the structured output cannot go on: it takes more than {limits.MASK_SECONDS * 1000:g} ms a token; "
                "simplify it"
            )
        return result


class Grammar:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: "LLMatcher", vocabulary: "LLTokenizer", source: "Source") -> None:
        self._matcher, self._vocabulary = matcher, vocabulary
        self._has_json, self._is_plain, self._named_tokens = source.has_json, source.is_plain, source.named_tokens()
        self._tail, self._allowance = b"", _Allowance()

    def copy(self) -> "Grammar":
        """For another sequence of the same request."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def for_request(self) -> "Grammar":
        other = self.copy()
        other._tail, other._allowance = b"", _Allowance()
        return other

    @property
    def exhausted(self) -> bool:
        """Whether the text is complete and nothing can follow."""
        return self._matcher.is_stopped()

    @property
    def mask_seconds(self) -> float:
        """The CPU time that a token has taken of late, over all sequences of its request."""
        return self._allowance.recent

    def mask(self, row: Logits, stop_ids: list[int]) -> None:
        """Forbid what may not come next. The stop ids are allowed where the text may end, or the grammar names them."""
        self._allowance.earn()
        own_eos, (may_end, bitmask) = self._vocabulary.eos_token, self._next_tokens()
        self._check()
        bits = np.frombuffer(bitmask, np.uint8)
        stops = [
            each for each in stop_ids if may_end or (each in self._named_tokens and bits[each >> 3] >> (each & 7) & 1)
        ]
        stop_logits = row[stops]
        biases = _BYTE_BIASES.take(bits, axis=0).ravel()[: len(row)]
        row[: len(biases)] += biases
        row[len(biases) :] = row[own_eos : own_eos + 1] = row[stop_ids] = -np.inf
        row[stops] = stop_logits
        if self._has_json:
            end_long_number(row, self._tail, self._matcher, self._vocabulary, stop_ids)

    def advance(self, token: int) -> None:
        self._allowance.spend(lambda: self._matcher.consume_token(token))
        self._check()
        if self._has_json:
            self._tail = extend_tail(self._tail, self._vocabulary, token)

    def _next_tokens(self) -> tuple[bool, bytes]:
        """Whether the text may end, and a bit for each token. The step gives up on a mask that takes too long."""

        def compute() -> tuple[bool, bytes]:
            return self._allowance.spend(lambda: (self._matcher.is_accepting(), self._matcher.compute_bitmask()))

        try:
            return (
                compute() if self._is_plain else on_stack(limits.MASK_STACK_BYTES, compute, limits.LONGEST_MASK_SECONDS)
            )
        except TimeoutError:
            raise ConfigError(
                f"the structured output cannot go on: one token takes more than {limits.LONGEST_MASK_SECONDS:g} s; "
                "simplify it"
            ) from None

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ConfigError(f"the structured output cannot go on: {_one_line(self._matcher.get_error())}")


@dataclass
class _Kept:
    """Requests that bring the same text at once wait for the first of them."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    outcome: Grammar | str | None = None  # the grammar at its start, or why it is refused


class GrammarCompiler:
    """Indexes the vocabulary on first use, and keeps the index and the latest grammars."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._kept = lru_cache(_KEPT_GRAMMARS)(lambda *key: _Kept())

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        stop_ids: Collection[int] = self._tokenizer.stop_token_ids
        try:
            return LLTokenizer(self._tokenizer.definition, eos_token=min(stop_ids, default=None))
        except ValueError as error:
            raise ConfigError(f"structured output does not work with this tokenizer: {_one_line(error)}") from None

    def compile(self, config: StructuredOutputConfig) -> Grammar:
        from relume.sampling.structure.trial import compile_after_trial

        kind = next((kind for kind in ("json_schema", "regex") if getattr(config, kind) is not None), "grammar")
        text, _ = getattr(config, kind) or "", self._vocabulary  # a tokenizer's fault is not the grammar's
        kept = self._kept(kind, text, os.getpid())  # a lock may be held for ever in a forked child
        with kept.lock:
            try:
                kept.outcome = kept.outcome or compile_after_trial(kind, text, self.build)
            except ValueError as error:
                kept.outcome = _one_line(error)
            if isinstance(kept.outcome, str):
                raise StructureError(kind, kept.outcome)
            return kept.outcome.for_request()

    def build(self, source: "Source") -> Grammar:
        """Without a trial, and so only for a source that is known to be safe. Raises ValueError."""
        from llguidance import LLMatcher

        from relume.sampling.structure.source import parser_limits

        matcher = LLMatcher(self._vocabulary, source.text, log_level=0, limits=parser_limits(source))
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return Grammar(matcher, self._vocabulary, source)
