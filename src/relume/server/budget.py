"""The one budget of memory for all that requests hold, from their uploads to their unread answers."""

import threading

from relume.server.errors import ApiError

_SMALL_BYTES = 2**20  # a request that holds no more is an ordinary one, for which some room is kept
# The shares of the budget that large requests may fill: when they come, and as their answers grow.
_ARRIVING_SHARE, _GROWING_SHARE = 3 / 4, 7 / 8


class MemoryBudget:
    """Sizes are estimates from above, made before the memory is taken. For any thread."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0
        self.lock = threading.Lock()

    @property
    def overdrawn(self) -> bool:
        """Whether answers have grown so far that a large one has to end."""
        return self.held > self.limit * _GROWING_SHARE


class Account:
    """What one request holds, by purpose. A new size for a purpose replaces the last."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self.held = budget, 0
        self._sizes: dict[str, int] = {}

    @property
    def large(self) -> bool:
        return self.held > _SMALL_BYTES

    def hold(self, purpose: str, size: int) -> None:
        """Raises if there is no room."""
        budget = self._budget
        with budget.lock:
            growth = size - self._sizes.get(purpose, 0)
            own = self.held + growth
            room = budget.limit * (_ARRIVING_SHARE if own > _SMALL_BYTES else 1)
            if growth > 0 and own > room:
                raise ApiError(
                    f"with its {purpose}, this request needs {own / 2**20:,.0f} MiB, but one may have "
                    f"{room / 2**20:,.0f}; send less, or raise the server's --queue-memory",
                    413,
                )
            if growth > 0 and budget.held + growth > room:
                message = f"other requests leave no memory for the {purpose} of this one; try again shortly"
                raise ApiError(message, 429, code="queue_full")
            self._set(purpose, size)

    def record(self, purpose: str, size: int) -> None:
        """For memory that is taken already."""
        with self._budget.lock:
            self._set(purpose, size)

    def close(self) -> None:
        for purpose in list(self._sizes):
            self.record(purpose, 0)

    def _set(self, purpose: str, size: int) -> None:
        growth, self._sizes[purpose] = size - self._sizes.get(purpose, 0), size
        self.held += growth
        self._budget.held += growth
