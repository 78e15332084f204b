"""The text that commands read from files and standard input, and noticing input that it leaves unread."""

import io
import os
import select
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from relume.cli.terminal import is_terminal, note
from relume.types.errors import InputError
from relume.types.settings import require

STANDARD_INPUT = "-"
MAX_PROMPT = 2**24  # characters
_MAX_BYTES = 4 * (MAX_PROMPT + 2)  # more UTF-8 than this is too long, even after a byte-order mark
# By their first bytes: what is often given in place of text.
_NOT_TEXT = {
    (b"%PDF-",): "a PDF; take its text out first, as with pdftotext",
    (b"PK\x03\x04",): "a Word, Excel or other zipped file; save it as plain text or CSV",
    (b"\xd0\xcf\x11\xe0",): "a Word or Excel file; save it as plain text or CSV",
    (b"\x89PNG", b"\xff\xd8\xff"): "a picture, which generate takes with --image",
}


def read_documents(paths: Sequence[str]) -> str:
    """One after another. Where there are several, each follows its name, so that a question can tell them apart."""
    require(paths.count(STANDARD_INPUT) < 2, "standard input can be read only once; give one --file -")
    documents: list[str] = []
    for path in paths:
        text = read_standard_input() if path == STANDARD_INPUT else read_file(path, "--file").rstrip("\n")
        name = "standard input" if path == STANDARD_INPUT else path
        if not text.strip():
            raise InputError(f"{name} is empty; give --file some text")
        shown_name = os.fsencode(name).decode(errors="replace")
        documents.append(f"{shown_name}:\n{text}" if len(paths) > 1 else text)
        if sum(map(len, documents)) > MAX_PROMPT:
            raise InputError(f"the files hold over {MAX_PROMPT:,} characters in all; give fewer")
    return "\n\n".join(documents)


def read_standard_input() -> str:
    return read_all_input().rstrip("\n")  # as a shell does for "$(cat file)"


def read_all_input() -> str:
    if sys.stdin is None:
        return ""
    if is_terminal("stdin"):
        note("Type the text, then Ctrl-D.")
    return _read(sys.stdin.buffer, "standard input")


def read_file(path: str, parameter: str) -> str:
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111 - Path.expanduser can raise
            return _read(file, path)
    except OSError as error:
        raise InputError(f"{parameter} takes a path, and {path!r:.200} cannot be read: {error.strerror}") from None


def _read(file: BinaryIO, name: str) -> str:
    data = file.read(_MAX_BYTES)
    for starts, kind in _NOT_TEXT.items():
        if data.startswith(starts):
            raise InputError(f"{name} is {kind}")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read(MAX_PROMPT + 1)
    except UnicodeError:
        raise InputError(f"{name} is not UTF-8 text; if it is text, save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{name} has a NUL character; remove it or, if the text is UTF-16, save it as UTF-8")
    if len(text) > MAX_PROMPT:
        raise InputError(f"{name} holds over {MAX_PROMPT:,} characters; shorten it")
    return text


class UnreadInput:
    """Never waits for standard input, nor takes a byte of it: it may be a loop's list, or a pipe that never ends."""

    def __init__(self, opened: Sequence[str]) -> None:
        """`opened` are the paths that the command reads. One may be standard input by another name, as /dev/stdin."""
        self._descriptor: int | None = None
        if sys.stdin is not None and not is_terminal("stdin") and STANDARD_INPUT not in opened:
            with suppress(OSError, ValueError):  # it is closed, or a program that calls `main` has replaced it
                given = os.fstat(descriptor := sys.stdin.fileno())
                files = filter(os.path.exists, opened)  # Path.exists raises for a long name, such as a schema's text
                if not any(os.path.samestat(given, Path(path).stat()) for path in files):
                    self._descriptor = descriptor

    def warn(self, last_time: bool = False) -> None:
        """Says it once. A pipe that has sent nothing is mentioned only the `last_time`, since it may yet end empty."""
        if self._descriptor is None:
            return
        advice = "give --file - to add it to the prompt, or </dev/null if it is not meant"
        if _has_unread_bytes(self._descriptor):
            note(f"warning: the text on standard input is not read; {advice}", dim=False)
            self._descriptor = None
        elif last_time and _is_silent_pipe(self._descriptor):
            note(f"Standard input is a pipe that has sent nothing so far, and is not read; {advice}.")


def _has_unread_bytes(descriptor: int) -> bool:
    import fcntl
    import termios

    with suppress(OSError):  # as from /dev/null, which counts nothing
        if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            return os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
        return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    return False


def _is_silent_pipe(descriptor: int) -> bool:
    """One that has ended counts as readable."""
    return stat.S_ISFIFO(os.fstat(descriptor).st_mode) and not select.select([descriptor], [], [], 0)[0]
