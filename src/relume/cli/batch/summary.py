"""What a batch says when it ends: how many rows failed or were cut off, which, and what to do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from relume.cli.batch.records import Record, has_failed, is_cut_off

_ROWS_NAMED = 5


@dataclass
class SomeRows:
    """Counts rows, and remembers the first few."""

    count: int = 0
    first: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, numbers: Sequence[int]) -> "SomeRows":
        return cls(len(numbers), list(numbers[:_ROWS_NAMED]))

    def add(self, number: int) -> None:
        self.count += 1
        if len(self.first) < _ROWS_NAMED:
            self.first.append(number)

    def __str__(self) -> str:
        more = f" and {self.count - len(self.first)} more" if self.count > len(self.first) else ""
        return f"{'row' if self.count == 1 else 'rows'} {', '.join(map(str, self.first))}{more}"


class Summary:
    def __init__(self, records: Iterable[Record]) -> None:
        self.failed, self.cut_off, self._first_error = SomeRows(), SomeRows(), ""
        self._longest_cut_off = 0  # in tokens
        for record in records:
            if has_failed(record):
                self.failed.add(record["row"])
                self._first_error = self._first_error or f"In row {record['row']}: {record['error']}"
            elif is_cut_off(record):
                self.cut_off.add(record["row"])
                self._longest_cut_off = max(self._longest_cut_off, record["generated_tokens"])

    @property
    def counts(self) -> str:
        """To follow the number of rows."""
        failed, cut_off = self.failed.count, self.cut_off.count
        if failed and cut_off:
            return f", {failed} of them failed and {cut_off} cut off"
        return f", {failed} of them failed" if failed else f", {cut_off} of them cut off" if cut_off else ""

    def advice(self, max_new_tokens: int | None) -> list[str]:
        lines = []
        if self.failed.count:
            lines += [f"Failed: {self.failed}. Mend the input and run again with --retry-errors. {self._first_error}"]
        if self.cut_off.count:
            remedy = "Run again with a higher --max-new-tokens and --retry-errors to finish them."
            cause = "They filled the context, or reached the model's own limit on new tokens."
            lines += [f"Cut off: {self.cut_off}. {remedy if self._longest_cut_off == max_new_tokens else cause}"]
        return lines
