"""Text to ids, by the `tokenizers` library, and each id back to its bytes."""

import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from threading import RLock
from typing import Any

from tokenizers import Encoding, Tokenizer, normalizers

from relume.text import overflow
from relume.text.control import ControlTokens
from relume.text.excerpts import Excerpts
from relume.text.markers import shown_markers
from relume.text.settings import TokenizerSettings
from relume.text.spelling import spelt_bytes
from relume.text.vocabulary_index import VocabularyIndex
from relume.types.errors import InputError, ModelError
from relume.types.settings import brief

# One for all codecs, whose work holds the GIL anyway. A fork waits for it, or the child could find it held for ever.
_excerpts_lock = RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_excerpts_lock.acquire, after_in_parent=_excerpts_lock.release, after_in_child=_excerpts_lock.release
    )

_LETS_THREADS_RUN = ContextVar("lets_threads_run", default=False)
_LONG_TEXT = 4000  # characters; a shorter one holds the GIL for no longer than Python code may


@contextmanager
def letting_threads_run() -> Iterator[None]:
    """Within this, a long text is encoded without the GIL, though that starts the library's thread pool."""
    before = _LETS_THREADS_RUN.set(True)
    try:
        yield
    finally:
        _LETS_THREADS_RUN.reset(before)


def _may_use_batch_call(text: str) -> bool:
    if (parallelism := os.environ.get("TOKENIZERS_PARALLELISM")) is not None:
        return parallelism == "false"
    return len(text) > _LONG_TEXT and _LETS_THREADS_RUN.get()  # left unset, the library turns it off in a forked child


class Codec:
    """With an index of the vocabulary, the first texts are encoded by excerpts, and the whole is built only later.

    The library's batch calls start a thread pool, which does not survive a fork, so they need it turned off.
    """

    def __init__(self, definition: bytes, index: bytes | None, settings: TokenizerSettings, mark: str = "") -> None:
        self._definition, self._stored_index, self._settings = definition, index, settings
        self._index = VocabularyIndex(index) if index else None
        self._library = _parse(self._index.frame.encode() if self._index else definition)
        self._unused = frozenset(settings.unused_ids)
        self._added = self._library.get_added_tokens_decoder()
        self._bytes: dict[int, bytes] = {}
        control = {token.content: token_id for token_id, token in self._added.items() if token.special}
        self.added_ids, self.control_ids = frozenset(self._added), frozenset(control.values())
        shown = {control[text] for text in shown_markers(control)}.difference(settings.stop_token_ids)
        self.hidden_ids = self.control_ids - shown
        self.control = ControlTokens(control, mark)
        self._remove_marks_in(self._library)
        self._excerpts = Excerpts(self._index, self._library) if self._index else None  # None once the library is whole

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy keeps the mark, so that it can encode what this one has rendered."""
        return Codec, (self._definition, self._stored_index, self._settings, self.control.mark)

    def build_whole(self) -> None:
        with _excerpts_lock:
            if self._excerpts:
                whole = _parse(self._definition)
                self._remove_marks_in(whole)
                self._library, self._excerpts = whole, None

    def _remove_marks_in(self, library: Tokenizer) -> None:
        unmark, normalizer = normalizers.Replace(self.control.mark, ""), library.normalizer
        library.normalizer = unmark if normalizer is None else normalizers.Sequence([unmark, normalizer])

    def encode(self, texts: list[str], add_special_tokens: bool, most: int | None = None) -> list[int]:
        """The ids of one text or a pair. `most` cuts the texts' ends, never the special tokens around them."""
        return self.encode_with_types(texts, add_special_tokens, most)[0]

    def encode_with_types(
        self, texts: list[str], add_special_tokens: bool, most: int | None = None
    ) -> tuple[list[int], list[int]]:
        """As `encode`, and each token's type, by which BERT tells the texts of a pair apart."""
        parts = [self._encode_bare(text) for text in texts]
        if most is not None:
            framing = self._library.num_special_tokens_to_add(len(parts) == 2) if add_special_tokens else 0
            if most < framing:
                raise InputError(f"max_length is {most}, but the special tokens alone take {framing}; raise it")
            _truncate(parts, most - framing)
        pair = parts[1] if len(parts) == 2 else None
        framed = self._library.post_process(parts[0], pair, add_special_tokens)
        ids, types = framed.ids, framed.type_ids
        bos = self._settings.special_token_ids.get("bos_token")
        if ids[:2] == [bos, bos] and framed.special_tokens_mask[:2] == [1, 0]:
            del ids[0], types[0]  # the text brought its own, as a rendered chat does
        return ids, types

    def encode_and_locate(self, text: str, offsets: Sequence[int]) -> tuple[list[int], list[int]]:
        """The ids of a text, with no special tokens added, and how many tokens end before each character offset."""
        encoding = self._encode_bare(text, with_offsets=bool(offsets))

        def end_of(position: int) -> int:
            _, end = encoding.token_to_chars(position) or (0, len(text))
            return end

        return encoding.ids, [bisect_left(range(len(encoding)), offset, key=end_of) for offset in offsets]

    def overflowing_start(self, text: str, context_length: int) -> int | None:
        tokens = overflow.overflowing_start(text, context_length, lambda start: len(self._encode_bare(start)))
        return tokens if tokens and overflow.reads_from_the_left(self._library) else None

    def _encode_bare(self, text: str, with_offsets: bool = False) -> Encoding:
        if not isinstance(text, str):
            raise InputError(f"a prompt must be text, not {brief(text)}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the text is not valid Unicode: it has a lone surrogate, U+{ord(text[error.start]):04X}, "
                f"at character {error.start}; check the encoding that it was read with"
            ) from None
        with _excerpts_lock:
            if self._excerpts and (encoding := self._excerpts.encode(text)) is not None:
                return encoding
        self.build_whole()
        if _may_use_batch_call(text):  # only a batch call lets other threads run meanwhile
            encode_batch = self._library.encode_batch if with_offsets else self._library.encode_batch_fast
            return encode_batch([text], add_special_tokens=False)[0]
        return self._library.encode(text, add_special_tokens=False)

    def token_bytes(self, token_id: int) -> bytes:
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(token_id)
        return self._bytes[token_id]

    def _spell(self, token_id: int) -> bytes:
        is_used = 0 <= token_id < self._settings.vocab_size and token_id not in self._unused
        text = self._token(token_id) if is_used else ""
        if token_id in self.control_ids or (self._settings.byte_level and token_id in self._added):
            return text.encode()
        if text and (mark := self._settings.continuation):
            return (text.removeprefix(mark) if text.startswith(mark) else " " + text).encode()
        return spelt_bytes(text, self._settings.byte_level)

    def _token(self, token_id: int) -> str:
        if self._index and token_id not in self._added:
            return self._index.token(token_id)
        return self._library.id_to_token(token_id) or ""


def _parse(definition: bytes) -> Tokenizer:
    try:
        return Tokenizer.from_str(definition.decode())
    except Exception as error:  # the library has no error class of its own
        raise ModelError(
            f"the model's tokenizer is damaged: {str(error)[:200]!r}; download it again, or pass another as tokenizer="
        ) from error


def _truncate(parts: list[Encoding], room: int) -> None:
    """Share `room` evenly; what the shorter text does not need goes to the longer."""
    for index, part in enumerate(sorted(parts, key=len)):
        part.truncate(room // (len(parts) - index))
        room -= len(part)
