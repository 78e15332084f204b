"""llama.cpp's two ways to keep a suggestion short. Both end it where a line begins."""

import secrets
from dataclasses import dataclass
from time import perf_counter

from relume.text.incremental import IncrementalDecoder
from relume.text.tokenizer import Tokenizer

# A stop string that no model writes. The engine thus ends the answer in the very step that reaches a limit.
LIMIT_MARK = "\ufdd0" + secrets.token_hex(8)


@dataclass
class LineLimits:
    """For one answer."""

    least_indent: int
    seconds: float  # from the first token; 0 for no limit
    reached: bool = False
    _started: float | None = None
    _indent: int | None = None  # of the current line while it is blank, and None on the first

    def cut(self, text: str) -> str:
        """The next piece of the answer, with `LIMIT_MARK` in place of what is past a limit."""
        self._started = self._started or perf_counter()
        for at, character in enumerate(text):
            if character == "\n":
                self.reached, self._indent = 0 < self.seconds < perf_counter() - self._started, 0
            elif self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and character != "\r":
                self.reached, self._indent = self._indent < self.least_indent, None
            if self.reached:
                return text[: at + (character == "\n")] + LIMIT_MARK
        return text


class LimitedDecoder(IncrementalDecoder):
    def __init__(self, tokenizer: Tokenizer, shown: list[int], limits: LineLimits) -> None:
        super().__init__(tokenizer, shown=shown, mid_text=True)
        self._limits = limits

    def push(self, token: int) -> str:
        return self._limits.cut(super().push(token))
