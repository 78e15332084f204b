"""The keywords that hold no subschema, put so that llguidance takes them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from relume.sampling.structure import limits
from relume.sampling.structure.keywords import BOUNDS, FORMATS, Schema, quote

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_LARGEST = 9 * 10**18  # llguidance counts in 64 bits
_FORMAT_LENGTHS = {"date-time": 35, "time": 24, "duration": 40}  # their digits have no other end; this fits nanoseconds

# llguidance has no lookahead, but it can match several patterns at once. Zod's emails and Pydantic's decimals begin so.
_LOOKAHEADS = {
    r"(?!\.)": r"^(?:[^.][\s\S]*)?$",
    r"(?!.*\.\.)": r"^\.?(?:[^.]+\.)*[^.]*$",
    r"(?!^[-+.]*$)": r"[^-+.]",
}
_ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
_PLAIN_LOOKAHEAD = re.compile(r"\(\?=((?:\\.|\[(?:\\.|[^]\\])*\]|[^()[\\|])*)\)(?![*?{])")


def scalar_keywords(schema: Schema, lenient: bool) -> Iterator[tuple[str, Any]]:
    """A keyword may come more than once."""
    for keyword, value in schema.items():
        if keyword in ("const", "enum", "multipleOf"):
            yield keyword, value
        elif keyword in BOUNDS:
            yield from _bound(keyword, value, schema)
        elif keyword in _COUNTS:
            yield from _count(keyword, int(value), lenient)
        elif keyword == "format" and value in FORMATS:
            # Zod's times have a pattern without the zone that the format asks for. Then the format only annotates.
            patterns = without_lookaheads(schema["pattern"]) if "pattern" in schema else []
            if not patterns or can_match({"format": value, "pattern": patterns[0]}):
                yield keyword, value
            if value in _FORMAT_LENGTHS:
                yield "maxLength", _FORMAT_LENGTHS[value]
        elif keyword == "pattern":
            patterns = without_lookaheads(value)
            if all(can_match({"pattern": each}) for each in patterns):
                yield from ((keyword, each) for each in patterns)
            elif not lenient:
                raise ValueError(
                    f"the pattern {quote(value)} cannot be enforced; "
                    "write it in Rust's syntax, without lookarounds, backreferences and word boundaries"
                )


def can_match(keywords: Schema, kind: str = "string") -> bool:
    """Whether llguidance can compile them."""
    from llguidance import LLMatcher  # the readers of answers import this module too

    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps({"type": kind} | keywords)))


def _bound(keyword: str, value: Any, schema: Schema) -> Iterator[tuple[str, Any]]:
    lower = keyword.endswith("inimum")
    if isinstance(value, bool):  # in draft 4 it says how the bound beside it is meant
        value = schema.get("minimum" if lower else "maximum") if value else None
    if value is not None:
        yield keyword, max(value, -_LARGEST) if lower else min(value, _LARGEST)


def _count(keyword: str, count: int, lenient: bool) -> Iterator[tuple[str, Any]]:
    if keyword.startswith("max") and count >= limits.UNREACHABLE_COUNT:
        return
    most = limits.ITEMS if keyword.endswith("Items") else limits.UNREACHABLE_COUNT
    if count <= most:
        yield keyword, count
    elif not lenient:
        raise ValueError(f"{keyword} is {quote(count)}, but the limit is {most:,}")


def without_lookaheads(pattern: str) -> list[str]:
    """Patterns that together mean the same, if its lookaheads are of the kinds above."""
    if pattern == _ZOD_DURATION:
        return [r"^P(\d+W|(\d+Y)?(\d+M)?(\d+D)?(T(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$", "[^PT]$"]
    if not pattern.startswith("^(?") or _has_outer_choice(pattern):
        return [pattern]
    patterns, rest = [], pattern[1:]
    while True:
        if known := next(filter(rest.startswith, _LOOKAHEADS), None):
            patterns.append(_LOOKAHEADS[known])
            rest = rest[len(known) :]
        elif match := _PLAIN_LOOKAHEAD.match(rest):
            patterns.append(f"^{match[1]}")
            rest = rest[match.end() :]
        else:
            return [f"^{rest}", *patterns]


def _has_outer_choice(pattern: str) -> bool:
    depth = 0
    for sign in re.findall(r"\\.|\[(?:\\.|[^]\\])*\]|[()|]", pattern):
        depth += (sign == "(") - (sign == ")")
        if sign == "|" and not depth:
            return True
    return False
