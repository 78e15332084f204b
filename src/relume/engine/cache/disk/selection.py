"""Which of a sequence's pieces go to the disk, and when."""

from relume.engine.cache.checkpoints import Shelf
from relume.engine.cache.disk.pieces import Piece, Pieces

_WORTH_A_CHECKPOINT = 128  # the fewest tokens that one must spare: a state takes up to 150 MiB
_NEAREST, _SPREAD = 64, 4  # of the checkpoints before a prompt's end: 64 tokens back, 256, 1,024 and so on


class Selection:
    """All blocks of full attention, as they fill. Of the checkpoints, the lasting ones and a few more."""

    def __init__(self, pieces: Pieces, longest: int) -> None:
        """Nothing after `longest` tokens is taken."""
        self._pieces, self._longest, self._size = pieces, longest, pieces.block_size
        self._prompt_length = len(pieces.sequence.tokens)
        self._checkpoints = checkpoints = pieces.sequence.checkpoints
        self._taken = 0  # in blocks
        if checkpoints:  # large blocks have them anywhere, and the disk only at a block's end
            checkpoints.add([position - position % self._size for position in checkpoints.positions[Shelf.LASTING]])

    def take(self, computed: int, cached: int, ending: bool) -> list[Piece]:
        """What is new, now that `computed` tokens are, of which `cached` came from a hit."""
        start, end = self._taken, min(computed, self._longest) // self._size
        if end <= start and not ending:
            return []
        self._taken = max(start, end)
        taken = self._pieces.in_full_groups(range(start, end))
        for position in self._chosen(start * self._size, end * self._size, cached, ending):
            taken += self._pieces.of_checkpoint(position // self._size)
        return taken

    def _chosen(self, start: int, end: int, cached: int, ending: bool) -> list[int]:
        if not self._checkpoints:
            return []
        lasting = self._checkpoints.positions[Shelf.LASTING]
        chosen = {position for position in lasting if position % self._size == 0}
        # A later prompt may part from this one where no message ends, most likely near its end.
        distance = _NEAREST
        while start < self._prompt_length and distance < self._prompt_length:
            chosen.add(self._latest(cached + _WORTH_A_CHECKPOINT, self._prompt_length - distance))
            distance *= _SPREAD
        chosen = {position for position in chosen if start < position <= end}
        if ending:  # of a long answer, or of a prompt that was cancelled half way
            after = self._prompt_length if end >= self._prompt_length else cached
            chosen.add(self._latest(after + _WORTH_A_CHECKPOINT, end))
        return sorted(position for position in chosen if position >= _WORTH_A_CHECKPOINT)

    def _latest(self, start: int, end: int) -> int:
        """The last checkpoint after `start` and up to `end` that is at a block's end, or 0."""
        assert self._checkpoints
        return max((each for each, _ in self._checkpoints.between(start, end) if each % self._size == 0), default=0)
