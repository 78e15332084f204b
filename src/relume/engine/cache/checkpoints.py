"""Where a sequence leaves what it takes to resume there.

Full attention can be resumed at any token. A recurrent layer needs a snapshot of its state, and a window layer the
blocks just before, so those are kept only where a later request is likely to part from this one.
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

CLOSE_INTERVAL = 64  # the most tokens that are computed again after an edit to the last message or to the answer
WIDE_INTERVAL = 1024
_MOST_ROUNDING = 32


class Shelf(IntEnum):
    """Each has its own room, so that the many passing checkpoints cannot push out the lasting ones."""

    PASSING = 0  # at close intervals, in the last message and the answer
    LASTING = 1  # at boundaries, at the ends of prompts and answers, where two prompts parted, and at wide intervals


@dataclass(slots=True)
class Checkpoints:
    """Positions, each a count of tokens. The sequences of a request share them."""

    unit: int  # all are multiples of this
    lasting: list[int]  # sorted
    passing: range

    def between(self, start: int, end: int) -> list[tuple[int, Shelf]]:
        """Those after `start` and up to `end`, in order."""
        shelves: dict[int, Shelf] = {}
        for shelf, positions in ((Shelf.PASSING, self.passing), (Shelf.LASTING, self.lasting)):
            shelves |= dict.fromkeys(positions[bisect_right(positions, start) : bisect_right(positions, end)], shelf)
        return sorted(shelves.items())

    def add(self, positions: Iterable[int]) -> None:
        self.lasting = sorted({*self.lasting, *(position - position % self.unit for position in positions)} - {0})


@dataclass(frozen=True, slots=True)
class CheckpointPlanner:
    block_size: int
    interval: int  # between passing checkpoints
    room: dict[Shelf, int]  # how many checkpoints each shelf holds

    def none_yet(self) -> Checkpoints:
        return Checkpoints(self._unit, [], range(0))

    def for_prompt(self, length: int, boundaries: list[int], context_length: int) -> Checkpoints:
        """`boundaries` are sorted. One prompt takes about half of the lasting room, or it would evict its own."""
        checkpoints, quarter = self.none_yet(), self.room[Shelf.LASTING] // 4
        system_prompt, latest = boundaries[:2], boundaries[-max(2, quarter) :]
        wide = max(WIDE_INTERVAL, length // (quarter + 1) + 1)
        checkpoints.add([*system_prompt, *latest, *range(wide, length, wide), length - 1])  # a hit leaves one token

        interval = self.interval - self.interval % self._unit
        last_message = boundaries[-2] if len(boundaries) > 1 else 0  # the last boundary may be that message's end
        start = max(last_message, length - self.room[Shelf.PASSING] * interval)
        checkpoints.passing = range(start - start % interval + interval, context_length, interval)
        return checkpoints

    @property
    def _unit(self) -> int:
        """The end of a block, unless that is too far back: others can share a block only once it is full."""
        return self.block_size if self.block_size <= _MOST_ROUNDING else 1
