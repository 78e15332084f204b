"""An HTTP request that is under way."""

import asyncio
import math
from contextlib import ExitStack
from time import perf_counter

from relume.engine.request import Request
from relume.server.budget import Account
from relume.server.errors import ApiError


class Exchange:
    """It has a request in the engine for each prompt."""

    def __init__(self, account: Account) -> None:
        self.arrived, self.account = perf_counter(), account
        self.requests: list[Request] = []
        self.leases = ExitStack()  # closed when neither a worker thread nor the engine has any more to do for it
        self.deadline = math.inf  # of its preparation, as `perf_counter`
        self.preparing = False  # a worker thread may still add requests
        self.submitted = False  # its preparation is over, or will never begin
        self.responding = True  # the client may still take more
        self.ignored: list[str] = []  # its fields that have no effect
        self.streaming = False
        self.token_bytes = 0  # the memory that a token of its answer takes
        self.changed = asyncio.Event()
        self.failure: ApiError | None = None
        self.failed = asyncio.Event()

    @property
    def done(self) -> bool:
        return self.submitted and all(request.done for request in self.requests)

    def cancel(self, failure: ApiError) -> None:
        """The engine's next step frees the blocks."""
        self.failure = self.failure or failure
        for request in self.requests:
            request.cancel()
        self.failed.set()
