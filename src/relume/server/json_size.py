"""What parsing a JSON text would cost, found without parsing it."""

from typing import NamedTuple

import numpy as np

from relume.server import limits
from relume.server.errors import ApiError

_CHUNK_BYTES = 2**20


class JsonSize(NamedTuple):
    text_bytes: int  # of its strings, once they are Python's
    values: int
    structures: int  # strings, lists and objects, which cost far more than numbers do

    @property
    def memory(self) -> int:
        """The bytes that it takes when parsed and validated."""
        return 2 * self.text_bytes + 56 * self.values + 256 * self.structures

    @property
    def seconds(self) -> float:
        return 2e-9 * self.text_bytes + 1e-7 * self.values + 2e-6 * self.structures


def checked_size(data: bytes, most_values: int = limits.BODY_VALUES_WITH_TOKENS) -> JsonSize:
    """Refuses a text that is too costly. Of one that is not JSON, the parser reads only a valid beginning."""
    unescaped = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quotes = commas = openers = 0
    for start in range(0, len(unescaped), _CHUNK_BYTES):
        chunk = unescaped[start : start + _CHUNK_BYTES]
        is_quote = chunk == ord('"')
        outside = chunk[np.logical_xor.accumulate(is_quote) == bool(quotes % 2)]
        quotes += int(np.count_nonzero(is_quote))
        commas += int(np.count_nonzero(outside == ord(",")))
        openers += int(np.count_nonzero((outside == ord("[")) | (outside == ord("{"))))
    # One wide character makes Python keep its whole string at up to four bytes each.
    width = 1 if data.isascii() and b"\\u" not in data else 4
    size = JsonSize(width * len(data), commas + 1, quotes // 2 + openers)
    for count, limit, things in (
        (size.structures, limits.BODY_STRUCTURES, "strings, lists and objects"),
        (size.values, most_values, "values"),
    ):
        if count > limit:
            raise ApiError(f"the body has {count:,} {things}, but the limit is {limit:,}; send less", 413)
    return size
