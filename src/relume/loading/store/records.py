"""Small JSON files that show any damage."""

import json
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

_HEAD = b'{"checksum": "%s", "record": '
_HEAD_BYTES = len(_HEAD % (b"0" * 32))


def encode_record(record: Any) -> bytes:
    return _sealed(json.dumps(record, separators=(",", ":")).encode())


def read_record(path: Path) -> Any:
    """The record, or None if the file is absent, unreadable, cut off or changed."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    body = content[_HEAD_BYTES:-1]
    return json.loads(body) if content == _sealed(body) else None


def _sealed(body: bytes) -> bytes:
    return _HEAD % xxh3_128_hexdigest(body).encode() + body + b"}"
