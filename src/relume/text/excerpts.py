"""Encode a text with only the part of the vocabulary that it can use, which is far quicker to build than the whole.

A merge joins neighbours within a word, so it can apply only if its product is a piece of that word. The library's own
BPE, given just those tokens with their ids and those merges in their order, therefore takes the very same steps.
"""

from tokenizers import Encoding, Tokenizer, models

from relume.text.vocabulary_index import VocabularyIndex

# Costs are counted in pieces of words that are looked up, which take about a microsecond each.
COST_OF_WHOLE = 2  # for each token of the vocabulary
COST_OF_EXCERPT = 1000  # beside its pieces


class Excerpts:
    """For one thread at a time. `library` is built from the index's frame, and is given a new model for each text."""

    def __init__(self, index: VocabularyIndex, library: Tokenizer) -> None:
        self._index, self._library = index, library
        self._budget = COST_OF_WHOLE * index.size

    def encode(self, text: str) -> Encoding | None:
        """None once the excerpts, with this one, would have cost more than building the whole tokenizer."""
        self._budget -= COST_OF_EXCERPT + len(text)
        if self._budget < 0:
            return None
        words = self._words(text)
        self._budget -= sum(len(word) * min(len(word) // 2, self._index.longest) for word in words)
        if self._budget < 0:
            return None
        self._library.model = self._model_for(words)
        return self._library.encode(text, add_special_tokens=False)

    def _words(self, text: str) -> set[str]:
        """What the model is handed, after added tokens, normalising and splitting have had their turn."""
        self._library.model = models.Unigram([("?", 0.0)], 0, False)  # it knows nothing, and gives each word back whole
        return set(self._library.encode(text, add_special_tokens=False).tokens)

    def _model_for(self, words: set[str]) -> models.BPE:
        index = self._index
        ids = index.ids_among(words | self._pieces(words)) + index.stand_ins
        tokens = {token_id: index.token(token_id) for token_id in ids}
        merges = [(tokens[left], tokens[right]) for left, right in index.merges_among(ids)]
        return models.BPE({token: token_id for token_id, token in tokens.items()}, merges, **index.options)

    def _pieces(self, words: set[str]) -> set[str]:
        """Without a stand-in, the library drops a character that is no token, and its neighbours can then merge."""
        index, characters = self._index, set("".join(words))
        unknown = characters - {index.token(token_id) for token_id in index.ids_among(characters)}
        drop_unknown = dict.fromkeys(map(ord, unknown))
        return {
            word[start:end]
            for word in (word.translate(drop_unknown) for word in words)
            for start in range(len(word))
            for end in range(start + 1, min(start + index.longest, len(word)) + 1)
        }
