"""Keep the text of messages from becoming control tokens.

A mark goes after the first character of anything in a message that reads like a control token, so `tokenizers` does
not find the token. Its normaliser, which runs next, takes the mark out again, and the rest is encoded as the plain
text that it is.
"""

import os
import re
from collections.abc import Callable, Collection
from functools import cached_property
from itertools import groupby

from relume.types.errors import InputError

Escape = Callable[[str], str]

_MOST_COMPARED = 32  # characters of a token in a pattern, whose parser is recursive
_LONG_TEXT = 1 << 18  # characters: from here on, checking every near miss in Python can take seconds


class ControlTokens:
    def __init__(self, texts: Collection[str], mark: str = "") -> None:
        self._texts = frozenset(texts)
        # Digits pass unchanged through a template's filters, such as tojson and upper; no one can guess these.
        self.mark = mark or f"{int.from_bytes(os.urandom(12)):029}"

    def render_safely(self, render: Callable[[Escape], str], check: Callable[[str], None]) -> str:
        """`render` runs a template, passing every string that it is given through the escape.

        `check` may refuse the text before the second run, whose marks can make it thirty times as long.
        """
        check(text := render(self.mark_tokens))
        # A template that joins strings or cuts words out of them can assemble a token from pieces. With every
        # possible first character marked it cannot, but it then misses tags that it looks for, like </think>.
        wary = render(self._mark_openers)
        return wary if wary != text and len(self._find(text)) > len(self._find(wary)) else text

    @cached_property
    def _starts(self) -> re.Pattern[str]:
        """Matches where a control token may start. One pattern of thousands of whole tokens is slow to compile."""
        beginnings = sorted({re.escape(text[:2]) for text in self._texts})
        return re.compile(f"(?={'|'.join(beginnings)})" if beginnings else "(?!)")

    @cached_property
    def _likely_starts(self) -> re.Pattern[str]:
        return re.compile(f"(?={_any_of(self._texts)})")

    @cached_property
    def _lengths(self) -> set[int]:
        return {len(text) for text in self._texts}

    @cached_property
    def _openers(self) -> dict[int, str]:
        return {ord(text[0]): text[0] + self.mark for text in self._texts if not text[0].isalnum()}

    def _find(self, text: str) -> list[int]:
        pattern = self._likely_starts if len(text) > _LONG_TEXT and self._texts else self._starts
        starts = (match.start() for match in pattern.finditer(text))
        return [at for at in starts if any(text[at : at + length] in self._texts for length in self._lengths)]

    def mark_tokens(self, text: str) -> str:
        cuts = [at + 1 for at in self._find(text)]
        if whole := next((text[cut - 1] for cut in cuts if text[cut - 1] in self._texts), None):
            raise InputError(f"a message holds {whole!r}, which this model can read only as a control token; remove it")
        return self.mark.join(text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))

    def _mark_openers(self, text: str) -> str:
        return self.mark_tokens(text).translate(self._openers)


def _any_of(texts: Collection[str], depth: int = 0) -> str:
    """A pattern that branches at each character, so that a near miss costs the same among thousands of texts."""
    if "" in texts or depth == _MOST_COMPARED:
        return ""
    groups = groupby(sorted(texts), key=lambda text: text[0])
    branches = (re.escape(first) + _any_of([text[1:] for text in group], depth + 1) for first, group in groups)
    return f"(?:{'|'.join(branches)})"
