"""Ends the numbers of JSON, which a small model may go on with until its budget ends.

No keyword of a schema bounds the digits of a fraction or of a value of any type, so this narrows the grammar's mask.
"""

import re
from typing import TYPE_CHECKING

import numpy as np

from relume.sampling.logits import Logits

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_TAIL_BYTES = 256
_NUMBER_AT_END = re.compile(rb"(?:^|[\s\[:,])(-?\d[\d.eE+-]*)\Z")
_MAY_GROW_TOO_LONG = re.compile(rb"\d{10}|[eE]")  # a token is taken to hold ten digits at most
# 19 digits hold any integer of 64 bits. With such an exponent, a double is still finite.
_TOO_LONG = re.compile(rb"-?(?:\d{20}|\d+\.\d{21}|[\d.]+[eE](?:[+-]?\d{4}|\+?[2-9]\d\d))")
_IN_OR_AFTER_NUMBER = re.compile(rb"[\d.eE+\-,\]}\s]")


def extend_tail(tail: bytes, vocabulary: "LLTokenizer", token: int) -> bytes:
    """The end of the text, as far as `end_long_number` needs it."""
    piece = b" " if vocabulary.is_special_token(token) else vocabulary.decode_bytes([token])
    return (tail + piece)[-_TAIL_BYTES:]


def end_long_number(
    row: Logits, tail: bytes, matcher: "LLMatcher", vocabulary: "LLTokenizer", stop_ids: list[int]
) -> None:
    """In a masked row, forbid the tokens that would make a number too long, unless the schema needs them."""
    if not (tail[-1:] in b"0123456789.eE+-" and (match := _NUMBER_AT_END.search(tail))):
        return
    if not _MAY_GROW_TOO_LONG.search(number := match[1]):
        return
    allowed, too_long = np.flatnonzero(row > -np.inf).tolist(), []
    for token in allowed:
        if token not in stop_ids:
            if not _IN_OR_AFTER_NUMBER.match(piece := vocabulary.decode_bytes([token])):
                return  # these digits are part of a string or a thought
            if piece[:1].isdigit() and _TOO_LONG.match(number + piece):
                too_long.append(token)
    if len(too_long) < len(allowed):
        row[too_long] = -np.inf
        return
    # It cannot end yet, as 0.000 cannot where the number must be positive. Take a digit after which it can.
    ends = [[vocabulary.eos_token], *map(vocabulary.greedy_tokenize, ",]}")]
    endless = [token for token in allowed if all(matcher.validate_tokens([token, *end]) <= len(end) for end in ends)]
    if len(endless) < len(allowed):
        row[endless] = -np.inf
