"""One of two matrices that are stored as one, in which their rows take turns."""

from dataclasses import dataclass

from relume.formats.rows import Bytes, SourceRows


def every_other(both: SourceRows, first: int) -> SourceRows:
    return _AlternateRows(both.type, both.rows // 2, both.columns, both, first)


@dataclass(frozen=True, slots=True)
class _AlternateRows(SourceRows):
    both: SourceRows
    first: int

    def _read(self, start: int, stop: int) -> Bytes:
        return self.both.read(2 * start, 2 * stop)[self.first :: 2]

    def spent(self, start: int, stop: int) -> list[Bytes]:
        return self.both.spent(2 * start, 2 * stop)
