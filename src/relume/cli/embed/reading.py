"""The texts to embed: from the command line, a file or standard input."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from relume.cli.batch.reading import Format, InputFile
from relume.cli.terminal import is_terminal
from relume.types.errors import InputError

STANDARD_INPUT = Path("-")


class Text(NamedTuple):
    id: str | int
    text: str
    place: str  # for messages


@dataclass(frozen=True)
class TextFile:
    """Can be iterated again and again. A bad row raises: in an array, no later vector would be in its place."""

    file: InputFile
    name: str

    def __iter__(self) -> Iterator[Text]:
        try:
            for row in self.file:
                place = f"row {row.number} of {self.name}"
                if not isinstance(row.prompt, str):
                    raise InputError(f"{place}: {row.error or 'the text must be a string, not a list'}")
                yield Text(row.id, row.prompt, place)
        except InputError as error:
            raise InputError(str(error).replace(str(self.file.path), self.name)) from None


@contextmanager
def open_texts(file: InputFile) -> Iterator[TextFile]:
    """A pipe is copied to a file first, since the rows are read twice."""
    if file.chosen_format is not Format.TEXT:
        file = replace(file, format=file.chosen_format, column=file.column or "text", image_column="")
    is_standard = file.path == STANDARD_INPUT
    if not (is_standard or file.path.is_fifo()):
        yield TextFile(file, str(file.path))
        return
    if is_standard and (sys.stdin is None or is_terminal("stdin")):
        raise InputError("there is nothing to embed; give texts, --input FILE, or pipe them in")
    with TemporaryDirectory() as folder:
        with (copy := Path(folder, "texts")).open("wb") as target:
            if is_standard:
                shutil.copyfileobj(sys.stdin.buffer, target)
            else:
                with file.path.open("rb") as pipe:
                    shutil.copyfileobj(pipe, target)
        yield TextFile(replace(file, path=copy), "standard input" if is_standard else str(file.path))
