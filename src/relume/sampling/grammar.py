"""Structured output: which tokens a JSON schema, regular expression or grammar allows next."""

import re
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from relume.sampling.logits import Logits
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ConfigError
from relume.types.structured_output import StructuredOutputConfig

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# For each byte of a bit mask, what to add to its eight logits.
_BYTE_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)
_PARSER_ITEMS = 10_000  # an object's optional properties take four each, and llguidance's default is 2,000


def _one_line(message: object) -> str:
    """Without the excerpt of the grammar that llguidance adds."""
    return " ".join(re.split(r"\n *\d+ \|", str(message))[0].split())[:400]


class Grammar:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: "LLMatcher", own_eos: int) -> None:
        self._matcher, self._own_eos = matcher, own_eos

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._own_eos)

    @property
    def exhausted(self) -> bool:
        """Whether the text is complete and nothing can follow."""
        return self._matcher.is_stopped()

    def mask(self, row: Logits, stop_ids: list[int]) -> None:
        """Forbid what may not come next. The stop ids are allowed exactly where the text may end."""
        stop_logits = row[stop_ids] if self._matcher.is_accepting() else -np.inf
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        biases = _BYTE_BIASES.take(bits, axis=0).ravel()[: len(row)]
        row[: len(biases)] += biases
        row[len(biases) :] = row[self._own_eos : self._own_eos + 1] = -np.inf
        row[stop_ids] = stop_logits

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ConfigError(f"the structured output cannot go on: {_one_line(self._matcher.get_error())}")


class GrammarCompiler:
    """Indexes the vocabulary on first use and keeps the index."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        stop_ids: Collection[int] = self._tokenizer.stop_token_ids
        try:
            return LLTokenizer(self._tokenizer.definition, eos_token=min(stop_ids, default=None))
        except ValueError as error:
            raise ConfigError(f"structured output does not work with this tokenizer: {_one_line(error)}") from None

    def compile(self, config: StructuredOutputConfig) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits, grammar_from

        try:
            if config.json_schema is not None:
                # Free whitespace lets a small model write blanks until its budget ends.
                name = "json_schema"
                source = LLMatcher.grammar_from_json_schema(
                    config.json_schema, {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
                )
            elif config.regex is not None:
                name = "regex"
                source = grammar_from("regex", config.regex)
            else:
                name = "grammar"
                source = grammar_from("grammar", config.grammar or "")  # GBNF, or Lark if it has a rule `start:`
            limits = LLParserLimits(max_items_in_row=_PARSER_ITEMS, verbose_errors=False)
            matcher = LLMatcher(self._vocabulary, source, log_level=0, limits=limits)
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except ValueError as error:
            raise ConfigError(f"the {name} cannot be used: {_one_line(error)}") from None
        return Grammar(matcher, self._vocabulary.eos_token)
