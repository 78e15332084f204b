"""A schema, regex or grammar as the text that llguidance compiles."""

import json
import re
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, grammar_from

from relume.sampling.structure import limits
from relume.sampling.structure.gbnf import gbnf_as_lark
from relume.sampling.structure.schema import rewrite_schema

# Free whitespace lets a small model write blanks until its budget ends.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# In Lark: a schema's keyword, and the comments, strings, regexes and tokens in which the same letters are not one.
_LARK_PIECE = re.compile(r'(%json\s*)|(?:#|//)[^\n]*|"(?:\\.|[^"\\])*+"|/(?:\\.|[^/\\])++/|<[^<>\s]+>')
_TOKEN_ID = re.compile(r"<\[([0-9]+)\]>")
_LARK_START = re.compile(r"^[ \t]*(?:%llguidance\b|start\s*:(?!:=))", re.MULTILINE)

_FIXED_REPEAT = re.compile(r"\{(?![01]\b)\d")  # llguidance spells out all text that is forced, in one mask


class Source(NamedTuple):
    text: str
    has_json: bool

    @property
    def is_plain(self) -> bool:
        """Whether it is a small schema, whose masks llguidance's own limits keep quick."""
        return self.has_json and len(self.text) <= limits.PLAIN_CHARACTERS and not _FIXED_REPEAT.search(self.text)

    def named_tokens(self) -> set[int]:
        """Those that it names singly by their ids, as in `<[2]>`."""
        if self.text.startswith("{"):  # not Lark
            return set()
        return {int(found[1]) for piece in _LARK_PIECE.finditer(self.text) if (found := _TOKEN_ID.fullmatch(piece[0]))}

    def without_tokens(self) -> str:
        """With token 0 for each that it names, so that any vocabulary will do."""
        if self.text.startswith("{"):  # not Lark
            return self.text
        return _LARK_PIECE.sub(lambda match: "<[0]>" if match[0].startswith("<") else match[0], self.text)


def parser_limits(source: Source) -> LLParserLimits:
    fuel = None if source.is_plain else limits.TIMED_LEXER_FUEL
    return LLParserLimits(max_items_in_row=limits.PARSER_ITEMS, step_lexer_fuel=fuel, verbose_errors=False)


def translate(kind: str, text: str) -> Source:
    """`kind` is a field of StructuredOutputConfig. Raises ValueError."""
    try:
        if kind == "json_schema":
            return Source(LLMatcher.grammar_from_json_schema(_schema_text(json.loads(text))), True)
        if kind == "regex":
            return Source(grammar_from("regex", text), False)
        return _with_rewritten_schemas(_as_lark(text))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _as_lark(grammar: str) -> str:
    """It is GBNF unless it has a rule `start:`."""
    if _LARK_START.search(grammar):
        return grammar
    try:
        return gbnf_as_lark(grammar)
    except ValueError as error:
        raise ValueError(f"it is neither Lark with a rule `start` nor GBNF: {error}") from None


def _with_rewritten_schemas(lark: str) -> Source:
    pieces, copied, position = [], 0, 0
    while match := _LARK_PIECE.search(lark, position):
        position = match.end()
        if match[1]:
            schema, end = json.JSONDecoder().raw_decode(lark, position)
            pieces += [lark[copied:position], _schema_text(schema)]
            copied = position = end
    return Source(LLMatcher.grammar_from_lark("".join(pieces) + lark[copied:]), bool(pieces))


def _schema_text(schema: Any) -> str:
    options = schema.get("x-guidance", {}) if isinstance(schema, dict) else {}
    if not (isinstance(schema, dict | bool) and isinstance(options, dict)):
        raise ValueError("a schema, and its x-guidance, must be JSON objects")
    rewritten = rewrite_schema(schema, bool(options.get("lenient")), bool(options.get("coerce_one_of")))
    return json.dumps(rewritten | {"x-guidance": _LAYOUT | options}, allow_nan=False)
