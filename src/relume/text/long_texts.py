"""Encode a text of any length piece by piece, since tokenising it at once takes 300 bytes a character."""

import re
from collections.abc import Iterator

from relume.text.tokenizer import Tokenizer

PIECE = 1 << 16  # characters
_MARGIN = 256  # characters on either side of a cut, which decide the tokens next to it
_WORD_END = re.compile(r"(?<=\w)\W")


def encode_long_text(tokenizer: Tokenizer, text: str) -> Iterator[int]:
    """The ids of all of it as plain text, with no special token in it or around it."""

    def encode(start: int, end: int) -> list[int]:
        return tokenizer.encode_ids(tokenizer.escape_control_tokens(text[max(start, 0) : end]), False)

    def parts_tokens(cut: int) -> bool:
        before = encode(cut - _MARGIN, cut)
        return encode(cut - _MARGIN, cut + _MARGIN)[: len(before)] == before

    start = 0
    while start < len(text):
        end = next(filter(parts_tokens, map(re.Match.start, _WORD_END.finditer(text, start + PIECE))), len(text))
        # With what comes before it, a piece does not get the space that some tokenizers put first.
        yield from encode(start - _MARGIN, end)[len(encode(start - _MARGIN, start)) :]
        start = end
