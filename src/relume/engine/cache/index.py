"""Finds the block that already holds a run of tokens after a given prefix."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from hashlib import blake2b
from typing import TypeAlias

Content: TypeAlias = tuple[int, ...]  # the tokens of one block, which need not be full


def first_digest(salt: str, adapters: Sequence[tuple[bytes, float]] = ()) -> bytes:
    """The digest of the empty prefix."""
    return blake2b(ascii((salt, *adapters) if adapters else salt).encode(), digest_size=32).digest()


def chain(prefix: bytes, content: Content) -> bytes:
    """The digest of a prefix and one more block. It is cryptographic, so that no prompt can pose as another."""
    return blake2b(repr(content).encode(), digest_size=32, key=prefix).digest()


def shared_length(first: Content | list[int], second: Content | list[int]) -> int:
    """The length of the common beginning."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


class PrefixIndex:
    def __init__(self) -> None:
        # Sorted, so that the longest match is a neighbour of the place where a content would go.
        self._after: dict[bytes, list[tuple[Content, int]]] = {}
        self._keys: dict[int, tuple[bytes, Content]] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._keys

    def find(self, prefix: bytes, content: Content) -> tuple[int, int]:
        """The most tokens of `content` that one block starts with, and that block."""
        entries = self._after.get(prefix, [])
        place = bisect_left(entries, (content,))
        if place < len(entries) and entries[place][0] == content:
            return len(content), entries[place][1]
        neighbours = entries[max(0, place - 1) : place + 1]
        return max(((shared_length(content, other), block) for other, block in neighbours), default=(0, -1))

    def find_whole(self, prefix: bytes, content: Content) -> tuple[int, int]:
        """As `find`, among the blocks that hold nothing but a beginning of `content`."""
        entries = self._after.get(prefix, [])
        return max(((len(held), block) for held, block in entries if content[: len(held)] == held), default=(0, -1))

    def find_exact(self, prefix: bytes, content: Content) -> int | None:
        """The block with these tokens, which must fill one."""
        length, block = self.find(prefix, content)
        return block if length == len(content) else None

    def entry(self, block: int) -> object:
        """The same object for as long as the block stays indexed, and else None. Any thread may ask."""
        return self._keys.get(block)

    def clear(self) -> None:
        self._after.clear()
        self._keys.clear()

    def add(self, prefix: bytes, content: Content, block: int) -> None:
        insort(self._after.setdefault(prefix, []), (content, block))
        self._keys[block] = prefix, content

    def remove(self, block: int) -> None:
        prefix, content = self._keys.pop(block)
        entries = self._after[prefix]
        del entries[bisect_left(entries, (content, block))]
        if not entries:
            del self._after[prefix]
