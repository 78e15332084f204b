"""Where a sequence leaves what it takes to resume there.

Full attention can be resumed at any token. A recurrent layer needs a snapshot of its state, and a window layer the
blocks just before, so those are kept only where a later request is likely to part from this one.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

CLOSE_INTERVAL = 64  # the most tokens that are computed again after an edit to the last message or to the answer
WIDE_INTERVAL = 1024
_MOST_ROUNDING = 32


class Shelf(IntEnum):
    """Each has its own room, so that the many checkpoints that might be needed cannot push out the few that will."""

    PASSING = 0  # at close intervals, in the last message and the answer
    EARLIER = 1  # after the messages before, and at wide intervals
    LASTING = 2  # around the system prompt, the last message and the answer, and where two prompts parted


@dataclass(slots=True)
class Checkpoints:
    """Positions, each a count of tokens. The sequences of a request share them."""

    unit: int  # all are multiples of this
    positions: dict[Shelf, Sequence[int]] = field(default_factory=lambda: dict.fromkeys(Shelf, ()))  # each sorted

    def between(self, start: int, end: int) -> list[tuple[int, Shelf]]:
        """Those after `start` and up to `end`, in order, each with the highest shelf that it is meant for."""
        found: dict[int, Shelf] = {}
        for shelf, positions in self.positions.items():
            found |= dict.fromkeys(positions[bisect_right(positions, start) : bisect_right(positions, end)], shelf)
        return sorted(found.items())

    def add(self, positions: Iterable[int], shelf: Shelf = Shelf.LASTING) -> None:
        rounded = {position - position % self.unit for position in positions}
        self.positions[shelf] = sorted({*self.positions[shelf], *rounded} - {0})


class CheckpointPlanner(NamedTuple):
    block_size: int
    interval: int  # between passing checkpoints
    room: dict[Shelf, int]  # how many checkpoints each shelf holds

    def none_yet(self) -> Checkpoints:
        # At the end of a block, unless that is too far back: others can share a block only once it is full.
        return Checkpoints(self.block_size if self.block_size <= _MOST_ROUNDING else 1)

    def for_prompt(
        self, length: int, boundaries: Collection[int], message_ends: list[int], context_length: int
    ) -> Checkpoints:
        """`boundaries` are the caller's. `message_ends` are guessed from the tokens, and sorted."""
        checkpoints = self.none_yet()
        system_prompt, last_message = message_ends[:1], message_ends[-2:]
        checkpoints.add([*boundaries, *system_prompt, *last_message, length - 1])  # a hit leaves one token to compute

        # No more than the shelf holds. The interval doubles, so that a growing chat keeps half of its positions.
        half = max(1, self.room[Shelf.EARLIER] // 2)
        wide = WIDE_INTERVAL << (length // (WIDE_INTERVAL * (half + 1))).bit_length()
        checkpoints.add([*message_ends[:-2][-half:], *range(wide, length, wide)], Shelf.EARLIER)

        interval = self.interval - self.interval % checkpoints.unit
        starts = [*message_ends[-2:-1], *(each for each in boundaries if each < length - interval)]
        start = max(0, length - self.room[Shelf.PASSING] * interval, *starts)
        checkpoints.positions[Shelf.PASSING] = range(start - start % interval + interval, context_length, interval)
        return checkpoints
