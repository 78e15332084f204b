"""Writing a file so that a failure leaves no part of it, and harms no earlier one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from relume.cli.writing_errors import writing_to


@contextmanager
def whole_or_not_at_all(path: Path) -> Iterator[BinaryIO]:
    """A file that is there is replaced only by a complete one, which takes over its permissions."""
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        with writing_to(path), path.open("wb") as file:
            yield file
        return
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.part")
    try:
        with writing_to(path), draft.open("wb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        error.filename = os.fspath(path) if error.filename == os.fspath(draft) else error.filename
        raise
    finally:
        draft.unlink(missing_ok=True)
