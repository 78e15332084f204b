"""The blocks of a sequence as the disk knows them."""

from hashlib import blake2b
from typing import NamedTuple

from relume.engine.cache.groups import GroupManager
from relume.engine.cache.index import Content, chain
from relume.engine.sequence import Sequence


class Piece(NamedTuple):
    """A full block of keys and values, or the state after a full block's tokens.

    A block that is not full also holds what its last user left there, so it never goes to the disk.
    """

    group: GroupManager
    place: int
    prefix: bytes
    content: Content
    key: bytes  # of the models and, from the first picture on, of the tower

    @property
    def name(self) -> str:
        hashed = chain(self.prefix, self.content) + self.group.number.to_bytes(4)
        return blake2b(hashed, digest_size=20, key=self.key).hexdigest()

    @property
    def size(self) -> int:
        return self.group.pool.block_bytes

    def in_memory(self) -> int | None:
        """The block that holds it."""
        return self.group.pool.index.find_exact(self.prefix, self.content)


class Pieces:
    """Those of one sequence. Lengths are counted in blocks."""

    def __init__(self, sequence: Sequence, groups: list[GroupManager], block_size: int, keys: tuple[bytes, bytes]):
        """`keys` are the models' and the tower's."""
        self.sequence, self.block_size, self._groups = sequence, block_size, groups
        self._text_key, self._picture_key = keys[0], b"".join(keys)

    def in_full_groups(self, places: range) -> list[Piece]:
        return [self._piece(group, place) for place in places for group in self._groups if group.keeps_all]

    def of_checkpoint(self, length: int) -> list[Piece]:
        """What windows and states need to resume after so many blocks. The latest come first."""
        groups = [group for group in self._groups if not group.keeps_all]
        return [self._piece(group, place) for group in groups for place in reversed(group.places_needed(length))]

    def last_of_checkpoint(self, length: int) -> list[Piece]:
        """One of each group, by which most lengths are quickly ruled out."""
        return [self._piece(group, length - 1) for group in self._groups if not group.keeps_all]

    def _piece(self, group: GroupManager, place: int) -> Piece:
        end, pictures = (place + 1) * self.block_size, self.sequence.pictures
        key = self._picture_key if pictures and pictures.tiles[0].start < end else self._text_key
        return Piece(group, place, *self.sequence.key(place, end, self.block_size), key)
