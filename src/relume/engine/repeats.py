"""Follows a growing text, to tell where it repeats itself and how likely it is to go on doing so."""

from itertools import count

# The chance that the next token repeats too, by how many have just done so. Each text then learns its own.
_FIRST_CHANCES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
_LONG_MATCH = len(_FIRST_CHANCES) - 1  # and longer ones count as this
_FORGETTING = 0.1  # the weight of the latest token in a chance
_SHORT_NGRAM = 2  # a single token says too little of the next


class Repeats:
    """The work for a token does not depend on the length of the text."""

    def __init__(self, longest_ngram: int) -> None:
        self._sizes = sorted({min(longest_ngram, _LONG_MATCH), min(longest_ngram, _SHORT_NGRAM)}, reverse=True)
        self._followers: dict[int, int] = {}  # by an n-gram's hash, the position after its latest occurrence
        self._read = 0  # tokens
        self._source = self._matched = 0  # the text's last `_matched` tokens are also those before `_source`
        self._chances = list(_FIRST_CHANCES)

    def read(self, tokens: list[int]) -> None:
        """`tokens` are those of the last call, and any that have been added."""
        if self._matched:
            self._follow_match(tokens)
        self._index(tokens)
        self._read = len(tokens)
        if not self._matched:
            self._find_match(tokens)

    def best_chance(self) -> float:
        """That the first token of a guess is right."""
        return self._chances[self._matched]

    def guess(self, tokens: list[int], most: int, least_chance: float) -> list[int]:
        """The next tokens, as far as all are right with at least this chance."""
        guessed: list[int] = []
        chance, period = 1.0, len(tokens) - self._source  # a match near the end is a loop, which goes on
        for ahead in range(most):
            chance *= self._chances[min(self._matched + ahead, _LONG_MATCH)]
            if chance < least_chance:
                break
            guessed.append(tokens[self._source + ahead % period])
        return guessed

    def _follow_match(self, tokens: list[int]) -> None:
        """Learn from each new token whether a guess would have been right, though the model may never have seen one."""
        for token in tokens[self._read :]:
            right = token == tokens[self._source]
            self._chances[self._matched] += _FORGETTING * (right - self._chances[self._matched])
            if not right:
                self._matched = 0
                return
            self._source += 1
            self._matched = min(self._matched + 1, _LONG_MATCH)

    def _index(self, tokens: list[int]) -> None:
        """Add the n-grams that have a token after them now."""
        for size in self._sizes:
            first = max(size, self._read)
            if first == len(tokens) - 1:
                self._followers[hash(tuple(tokens[first - size : first]))] = first
            else:  # a prompt has many, and this way no Python runs for each
                ngrams = zip(*(tokens[start:-1] for start in range(first - size, first)), strict=False)
                self._followers.update(zip(map(hash, ngrams), count(first)))

    def _find_match(self, tokens: list[int]) -> None:
        for size in self._sizes:
            if source := self._followers.get(hash(tuple(tokens[-size:]))):
                matched, most = 0, min(source, _LONG_MATCH)
                while matched < most and tokens[source - matched - 1] == tokens[-matched - 1]:
                    matched += 1
                self._source, self._matched = source, matched
                return
