"""What a cache with no set size may take of the host's memory."""

from time import monotonic
from typing import ClassVar
from weakref import WeakSet

from relume.backends.host_memory import available_memory, total_memory

_HEADROOM = 0.1  # of all memory: for activations, a vision tower and the rest of the system
_LEAST = 1 / 16  # of all memory. Weights that fill it are read again from their file, which is slow but works
_LOOK_SECONDS = 1.0


class Allowance:
    """What is left beside the weights, other models and replicas.

    Others come and go, and a cache takes memory only as it fills, so the answer is worked out afresh as it runs.
    """

    _open: ClassVar[WeakSet["Allowance"]] = WeakSet()  # of all engines in this process

    def __init__(self, weight_bytes: int, replicas: int = 1) -> None:
        """`replicas` is how many processes on this host run the model, this one included."""
        self.weight_bytes, self._replicas = weight_bytes, replicas
        self.total = total_memory()
        self._limit, self._looked_at = 0, -_LOOK_SECONDS
        self._open.add(self)

    @property
    def most(self) -> int:
        """If this model and its replicas had the host to themselves."""
        return self._share(self.total - self.weight_bytes)

    def limit(self, resident: int) -> int:
        """The bytes that the cache may have now, when it holds `resident`."""
        if (now := monotonic()) - self._looked_at >= _LOOK_SECONDS:
            # Weights that were never read are in nobody's figures yet, so those of this process are counted too.
            limit = self._share(self.total - sum(each.weight_bytes for each in list(self._open)))
            if (available := available_memory()) is not None:
                limit = min(limit, max(resident + available - int(self.total * _HEADROOM), self._share(0)))
            self._limit, self._looked_at = limit, now
        return self._limit

    def close(self) -> None:
        self._open.discard(self)

    def _share(self, left: int) -> int:
        return int(max(left - self.total * _HEADROOM, self.total * _LEAST)) // self._replicas
