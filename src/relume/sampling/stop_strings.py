"""Stop strings, matched on text as it arrives."""

from dataclasses import dataclass

_BLANKS = " \n"


@dataclass(frozen=True, slots=True)
class StopStrings:
    strings: tuple[str, ...]
    include: bool  # cut after the match, not before it
    trim: bool  # drop spaces and newlines before the cut

    @property
    def longest(self) -> int:
        return max(map(len, self.strings))

    def scan(self, text: str) -> tuple[int, str]:
        """How much of `text` is certain to be output, and the stop string that cuts it there, if any.

        The match that ends first wins, so the cut does not depend on where tokens end.
        """
        matches = [(start + len(string), start) for string in self.strings if (start := text.find(string)) >= 0]
        if matches:
            end, start = min(matches)
            cut, matched = end if self.include else start, text[start:end]
        else:
            cut, matched = min(_open_match(text, string) for string in self.strings), ""
        return len(text[:cut].rstrip(_BLANKS)) if self.trim else cut, matched


def _open_match(text: str, string: str) -> int:
    """Where the longest ending of `text` that begins `string` starts."""
    starts = range(max(0, len(text) - len(string) + 1), len(text))
    return next((start for start in starts if string.startswith(text[start:])), len(text))
