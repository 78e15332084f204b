"""Find out that a text cannot fit in the context from its beginning, since tokenising takes 300 bytes a character.

A text's length proves nothing: one token may be a hundred characters, and a tokenizer may drop any number of them.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from tokenizers import Tokenizer

FIRST_SAMPLE = 1 << 14  # characters
USUAL_TOKEN = 6  # characters. A text of no more for each token of the context costs what one that fits may cost
_MARGIN = 1024  # tokens. Near a cut the tokens differ from those of the whole text
_NEXT_WORDS = re.compile(r"\S[\s\S]{0,127}")
_BLANK_RUNS = re.compile(r"(?: |\\[snrt]|[][+*?|^$]|\{[\d,]+\})+")  # a regex that matches nothing but white space


def overflowing_start(text: str, context_length: int, count: Callable[[str], int]) -> int | None:
    """The tokens in a beginning of the text that is clearly too long by itself, or None if all of it must be read."""
    if len(text) <= USUAL_TOKEN * context_length:
        return None
    too_many, length = context_length + context_length // 16 + _MARGIN, FIRST_SAMPLE
    while 2 * length <= len(text):
        # White space at the cut may be swallowed by the token after it, or stripped if nothing follows.
        following = _NEXT_WORDS.search(text, length)
        if (tokens := count(text[:length] + (following[0] if following else ""))) > too_many:
            return tokens
        length = int(length * min(max(1.1 * too_many / max(tokens, 1), 1.5), 4))
    return None


def reads_from_the_left(library: Tokenizer) -> bool:
    """False if the end of a text could undo its beginning, as it does where a normaliser deletes `<!--.*-->`."""
    if type(library.model).__name__ not in ("BPE", "Unigram"):  # the others make one token of a word too long to know
        return False
    parts = (part for part in (library.normalizer, library.pre_tokenizer) if part is not None)
    for step in (step for part in parts for step in _steps(json.loads(part.__getstate__()))):
        deletes = step["type"] == "Replace" or step.get("behavior") == "Removed"
        pattern = step.get("pattern", {}).get("Regex")
        # An inverted split keeps what it matches, and tiktoken's patterns are written that way.
        if deletes and pattern and not step.get("invert") and not _BLANK_RUNS.fullmatch(pattern):
            return False
    return True


def _steps(part: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield part
    for inner in (*part.get("normalizers", ()), *part.get("pretokenizers", ())):
        yield from _steps(inner)
