"""What the user types or pipes in."""

import os
import shlex
import sys
from contextlib import suppress
from importlib import import_module

from relume.cli.terminal import is_terminal
from relume.types.errors import InputError

FENCE = '"""'


class Keyboard:
    def __init__(self) -> None:
        self.interactive = is_terminal("stdin")
        if self.interactive:
            with suppress(ImportError):
                # Importing it gives `input` editing and history. Brackets keep a pasted text in one message.
                import_module("readline").parse_and_bind("set enable-bracketed-paste on")
        elif sys.stdin is None:
            raise InputError("standard input is closed; chat in a terminal, or pipe the messages in")
        else:
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]

    def line(self, prompt: str) -> str:
        try:
            return input(prompt if self.interactive else "")
        except UnicodeError:
            raise InputError("the input is not UTF-8 text; convert it to UTF-8") from None

    def whole(self, text: str) -> str:
        """The text or, if it begins with a fence, all up to the closing one."""
        if not text.startswith(FENCE):
            return text
        try:
            while len(text) < 2 * len(FENCE) or not text.rstrip().endswith(FENCE):
                text += "\n" + self.line("... ")
        except EOFError:
            if self.interactive:
                raise
            raise InputError(f"the input ends inside a message that began with {FENCE}; close it") from None
        return text.rstrip()[len(FENCE) : -len(FENCE)].strip("\n")

    def agrees(self, question: str) -> bool:
        with suppress(EOFError):
            return self.line(f"{question} [y/N] ").strip().lower() in ("y", "yes")
        print()
        return False


def typed_path(path: str) -> str:
    """A terminal quotes or escapes the path of a file that is dragged into it. A lone apostrophe is part of a name."""
    if "\0" in path:
        raise InputError("a path cannot hold a NUL character")
    if not os.path.lexists(path) and (path[0] in "'\"" or "\\" in path):
        with suppress(ValueError):
            (path,) = shlex.split(path)
    return os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser can raise
