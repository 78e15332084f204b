"""How often a head's drafts have been right."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

_FIRST_CHANCE = 0.85  # about what trained heads reach
_FORGETTING = 1 / 16  # the weight of the latest outcome in a chance
_QUICK_FORGETTING = 1 / 5  # when there is little to go by: at first, and after a pause
_FIRST_OUTCOMES = 4
_DRIFT = 1 / 64  # an untried depth comes to look like the one before it, and so is tried again


@dataclass(slots=True)
class Acceptance:
    # By depth: that a draft is right, if all before it are.
    chances: list[float] = field(default_factory=lambda: [_FIRST_CHANCE])
    outcomes: int = 0
    steps_since_wrong: float = float("inf")  # infinite if the latest first draft was right

    def copy(self) -> "Acceptance":
        return replace(self, chances=self.chances[:])

    def depth(self, least_chance: float, most: int) -> int:
        """How many drafts are all right with at least this chance."""
        chance = 1.0
        for depth in range(most):
            chance *= self.chances[min(depth, len(self.chances) - 1)]
            if chance < least_chance:
                return depth
        return most

    def learn(self, guessed: Sequence[int], chosen: Sequence[int], after_pause: bool) -> None:
        """`chosen` are the tokens that came in place of those guessed, as far as they are known."""
        chances = self.chances
        weight = _QUICK_FORGETTING if after_pause or self.outcomes < _FIRST_OUTCOMES else _FORGETTING
        chances += chances[-1:] * (len(guessed) - len(chances))
        for depth, (guess, token) in enumerate(zip(guessed, chosen, strict=False)):
            chances[depth] += weight * ((guess == token) - chances[depth])
            if guess != token:
                break
        for depth in range(len(guessed), len(chances)):
            chances[depth] += _DRIFT * (chances[depth - 1] - chances[depth])
        self.outcomes += 1
        self.steps_since_wrong = float("inf") if guessed[0] == chosen[0] else 0

    def give_up(self) -> None:
        """Until the next probe, for a head whose logits are no numbers."""
        self.chances, self.steps_since_wrong = [0.0], 0
