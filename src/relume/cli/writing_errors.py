"""The system's error for a failed write, as on a full disk, names no file. These put the name in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

STANDARD_OUTPUT = "standard output"


@contextmanager
def writing_to(name: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = error.filename or os.fspath(name)
        raise


class NamedOutput:
    """Stands in for `sys.stdout`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with writing_to(STANDARD_OUTPUT):
            return self._stream.write(text)

    def flush(self) -> None:
        with writing_to(STANDARD_OUTPUT):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
