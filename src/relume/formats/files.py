"""What the readers share: mapping a file, recognising a wrong one, and placing tensors inside it."""

import json
import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume.types.errors import ModelError

_LFS_POINTER = b"version https://git-lfs"
_WEB_PAGES = (b"<!doctype", b"<html", b"<head", b"<?xml")


class CutOffError(ModelError):
    """A file ends before something that it announces."""


@dataclass(frozen=True, slots=True)
class ModelFile:
    """A file's bytes, and the name that messages call it by."""

    name: str
    content: bytes | mmap.mmap

    @classmethod
    def map(cls, path: Path) -> "ModelFile":
        try:
            with path.open("rb") as file:
                is_empty = path.stat().st_size == 0  # which mmap refuses
                return cls(str(path), b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}; check the file and its permissions") from error

    @property
    def size(self) -> int:
        return len(self.content)

    def damaged(self, fault: str) -> ModelError:
        return ModelError(f"{self.name} is damaged: {fault}; download or convert it again")

    def cut_off(self, what: str, end: int) -> CutOffError:
        return CutOffError(
            f"{self.name} is cut off or damaged: it has {self.size:,} bytes but {what} needs {end:,}; download it again"
        )

    def refuse_failed_download(self) -> None:
        """Name what a failed download leaves under the right file name."""
        start = self.content[:256]
        if not start:
            raise ModelError(f"{self.name} is empty; download it again")
        if start.startswith(_LFS_POINTER):
            raise ModelError(f"{self.name} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
        if start.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith(_WEB_PAGES):
            raise ModelError(
                f"{self.name} is a web page, not a model file; download it again by its direct link "
                "(on Hugging Face, /resolve/ in place of /blob/)"
            )

    def view(self, tensor: str, start: int, size: int) -> NDArray[np.uint8]:
        if start + size > self.size:
            raise self.cut_off(f"tensor {quoted(tensor)}", start + size)
        return self._bytes(tensor, start, size)

    def _bytes(self, tensor: str, start: int, size: int) -> NDArray[np.uint8]:
        return np.frombuffer(self.content, np.uint8, size, start)

    def refuse_overlaps(self, spans: Iterable[tuple[int, int, str]]) -> None:
        """Tensors that shared bytes would let a small file ask for any amount of memory."""
        previous_end = 0
        for start, size, tensor in sorted(spans):
            if start < previous_end:
                raise self.damaged(f"tensor {quoted(tensor)} overlaps another")
            previous_end = start + size


def parse_json_object(text: str, name: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name} is not valid JSON ({error}); mend it or download it again") from None
    if not isinstance(value, dict):
        raise ModelError(f"{name} does not hold a JSON object; mend it or download it again")
    return value


def quoted(value: object) -> str:
    """A value from a file, made short and fit for one line of a message."""
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:100]}..."
