"""Turn tokens into text as they arrive."""

from codecs import utf_8_decode
from collections.abc import Collection
from copy import copy
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from relume.text.tokenizer import Tokenizer


class IncrementalDecoder:
    """The pieces, with `flush()` last, join to `tokenizer.decode(tokens)`.

    An id beyond the vocabulary, which a model with a padded embedding can produce, gives no text.
    The control tokens in `shown` are never skipped. With `mid_text`, the first token keeps its leading space.
    """

    def __init__(
        self,
        tokenizer: "Tokenizer",
        skip_special_tokens: bool = True,
        shown: Collection[int] = (),
        mid_text: bool = False,
    ) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.hidden_token_ids if skip_special_tokens else frozenset()
        if shown:
            self._skipped -= frozenset(shown)
        self._strip_space = tokenizer.adds_space_prefix and not mid_text
        self._pending = b""  # the start of a character

    def push(self, token: int) -> str:
        """The characters that `token` completes."""
        if token in self._skipped or not (data := self._pending + self._token_bytes(token)):
            return ""
        if self._strip_space:
            data, self._strip_space = data.removeprefix(b" "), False
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character, or else nothing."""
        pending, self._pending = self._pending, b""
        return pending.decode(errors="replace")

    def copy(self) -> Self:
        return copy(self)
