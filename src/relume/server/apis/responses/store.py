"""The responses that later requests may refer to. They are kept in memory, as JSON, up to a number of bytes."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from relume.server.errors import ApiError

STORE_BYTES = 256 * 2**20

# What Python takes beside the JSON, from above.
_RESPONSE_BYTES, _OUTPUT_ITEM_BYTES, _PIECE_BYTES, _POINTER_BYTES = 1024, 256, 256, 8


@dataclass(frozen=True)
class StoredResponse:
    """It holds only its own turn, so that a chain takes memory in proportion to its length."""

    id: str
    previous_id: str | None
    settings: bytes  # the fields that repeat its request
    input: tuple[bytes, ...]
    output: dict[str, bytes]  # by the items' ids
    outcome: bytes  # its other fields

    @property
    def items(self) -> tuple[bytes, ...]:
        return *self.input, *self.output.values()

    @property
    def pieces(self) -> tuple[bytes, ...]:
        return self.settings, self.outcome, *self.items

    @property
    def overhead(self) -> int:
        return _RESPONSE_BYTES + _OUTPUT_ITEM_BYTES * len(self.output) + _POINTER_BYTES * len(self.input)


class ResponseStore:
    """Drops what was used longest ago. For any thread.

    Equal pieces are kept once, since an agent sends its instructions and tools, and often its whole past, every turn.
    """

    def __init__(self) -> None:
        self.held = 0  # bytes
        self._lock = threading.Lock()
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()  # the next to be dropped first
        self._owners: dict[str, str] = {}  # the response of each output item
        self._pieces: dict[bytes, bytes] = {}  # for each value, its one copy
        self._uses = Counter[bytes]()

    def add(self, response: StoredResponse) -> None:
        with self._lock:
            self._responses[response.id] = replace(
                response,
                settings=self._share(response.settings),
                input=tuple(map(self._share, response.input)),
                output={name: self._share(item) for name, item in response.output.items()},
                outcome=self._share(response.outcome),
            )
            self._owners |= dict.fromkeys(response.output, response.id)
            self.held += response.overhead
            self._use(response.id)
            while self.held > STORE_BYTES:
                self._drop(next(iter(self._responses)))

    def get(self, response_id: str) -> StoredResponse:
        with self._lock:
            return self._find(response_id)

    def delete(self, response_id: str) -> None:
        with self._lock:
            self._drop(self._find(response_id).id)

    def item(self, item_id: str, param: str) -> bytes:
        with self._lock:
            if item_id not in self._owners:
                raise _unknown(f"the item {item_id!r}", 404, param, "item_not_found")
            return self._responses[self._owners[item_id]].output[item_id]

    def conversation(self, response_id: str) -> list[bytes]:
        """All items up to the end of this response."""
        with self._lock:
            chain = self._use(response_id)
        if not chain or chain[-1].previous_id:
            missing = f"{chain[-1].previous_id!r}, on which {response_id!r} builds," if chain else repr(response_id)
            raise _unknown(f"the response {missing}", 400, "previous_response_id", "previous_response_not_found")
        return [item for response in reversed(chain) for item in response.items]

    def _find(self, response_id: str) -> StoredResponse:
        if response_id not in self._responses:
            raise _unknown(f"the response {response_id[:256]!r}", 404, None, "response_not_found")
        return self._responses[response_id]

    def _use(self, response_id: str) -> list[StoredResponse]:
        """Gives its chain, the newest first. That is also the order of dropping, so what is left can be continued."""
        chain = list(self._chain(response_id))
        for response in chain:
            self._responses.move_to_end(response.id)
        return chain

    def _chain(self, response_id: str | None) -> Iterator[StoredResponse]:
        while response_id and (response := self._responses.get(response_id)):
            yield response
            response_id = response.previous_id

    def _share(self, piece: bytes) -> bytes:
        if piece not in self._pieces:
            self._pieces[piece] = piece
            self.held += len(piece) + _PIECE_BYTES
        self._uses[piece] += 1
        return self._pieces[piece]

    def _drop(self, response_id: str) -> None:
        response = self._responses.pop(response_id)
        self.held -= response.overhead
        for item_id in response.output:
            del self._owners[item_id]
        for piece in response.pieces:
            self._uses[piece] -= 1
            if not self._uses[piece]:
                del self._uses[piece], self._pieces[piece]
                self.held -= len(piece) + _PIECE_BYTES


def _unknown(what: str, status: int, param: str | None, code: str) -> ApiError:
    message = (
        f"{what} is not stored here: it had store set to false, was deleted or dropped to make room, or was made "
        "before a restart or by another replica; send the whole conversation as input"
    )
    return ApiError(message, status, param, code)
