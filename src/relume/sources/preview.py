"""A model that is still on the hub, opened from its headers. Its tensors have types and shapes, but hold zeros."""

import mmap
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from relume.formats.files import ModelFile
from relume.sources.hub_errors import HubError
from relume.sources.source import Source

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_FIRST_BYTES = 1 << 18  # all of most headers that hold no vocabulary
_GROWTH = 4
_SMALL_BYTES, _MOST_SMALL = 1 << 14, 256
_NEVER_INSPECTED = re.compile(r"norm|bias$")
_CONNECTIONS = 8


class NoRangesError(HubError):
    """A mirror or proxy does not serve parts of files."""


@dataclass(frozen=True)
class _Head(ModelFile):
    """A file of which `content` is only the start."""

    whole_size: int
    small_tensors: dict[int, int] = field(default_factory=dict)  # their sizes, by their starts
    values: dict[int, bytes] = field(default_factory=dict)  # of those that have been fetched

    @property
    def size(self) -> int:
        return self.whole_size

    @cached_property
    def _zeros(self) -> mmap.mmap:
        """Memory that cannot be written is not charged for, however large."""
        return mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)

    def _bytes(self, tensor: str, start: int, size: int) -> NDArray[np.uint8]:
        if start in self.values:
            return np.frombuffer(self.values[start], np.uint8, size)
        if 0 < size <= _SMALL_BYTES and not _NEVER_INSPECTED.search(tensor):
            self.small_tensors[start] = size
        return np.frombuffer(self._zeros, np.uint8, size, start)


@dataclass(frozen=True, repr=False, kw_only=True)
class Preview(Source):
    """`files` has all but the weights. Nothing is read of those until it is asked for."""

    weights: dict[str, str]  # their paths in the repository, by role
    read: Callable[[str, int, int], tuple[bytes, int]]  # from a path, a start and a stop: those bytes, and its size
    _heads: dict[str, _Head] = field(default_factory=dict)

    def map_weights(self) -> list[ModelFile]:
        return _in_parallel(self.map, list(self.weights))

    def map(self, role: str) -> ModelFile:
        if role not in self.weights:
            return super().map(role)
        if role not in self._heads:
            self._heads[role] = self._read_head(self.weights[role])
        return self._heads[role]

    def fetch_small_tensors(self) -> bool:
        """Give later `open`s the true values of tensors that are really settings, such as a rope's factors.

        False if there were none to fetch.
        """

        def fetch(span: tuple[int, int, str]) -> None:
            size, start, role = span
            self._heads[role].values[start] = self.read(self.weights[role], start, start + size)[0]

        spans = [
            (size, start, role)
            for role, head in self._heads.items()
            for start, size in head.small_tensors.items()
            if start not in head.values
        ]
        return bool(_in_parallel(fetch, sorted(spans)[:_MOST_SMALL]))

    def _read_head(self, path: str) -> _Head:
        name = f"{self.origin.name.label}:{path}" if self.origin else path
        content, size = self.read(path, 0, _FIRST_BYTES)
        while len(content) < size and not self.format.holds_header(ModelFile(name, content)):
            if not (more := self.read(path, len(content), len(content) * _GROWTH)[0]):
                break
            content += more
        return _Head(name, content, size)


def _in_parallel(work: Callable[[_Item], _Result], items: list[_Item]) -> list[_Result]:
    pool = ThreadPoolExecutor(_CONNECTIONS)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)  # after a failure or Ctrl-C
