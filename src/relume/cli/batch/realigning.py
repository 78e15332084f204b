"""Keeps a batch's answers when rows of the input were changed, added, removed or sorted, or the token limit rose."""

from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from relume.cli.batch.reading import InputFile, InputRow
from relume.cli.batch.records import (
    Record,
    RowResult,
    as_line,
    has_other_pictures,
    hash_input,
    hash_settings,
    hashes_with_numbers,
    is_cut_off,
    make_record,
)
from relume.cli.batch.summary import SomeRows
from relume.cli.batch.writing import START_AFRESH, OutputFile
from relume.cli.terminal import note
from relume.types.errors import InputError

_WAITING = "not answered yet; run the command with --retry-errors"
_MAX_TRIALS = 10**8  # enough to sort 10,000 rows without ids


def realign(out: OutputFile, source: InputFile, settings: Mapping[str, Any]) -> None:
    """Rewrite the file to fit the input, with the rows that need an answer as failed. A refusal changes nothing."""
    records = list(_under_these_options(out, settings))
    matcher = _Matcher(records)
    kept = {row.number: record for row in source if (record := matcher.take(row))}
    lost = SomeRows.of(sorted(record["row"] for record in matcher.untaken() if _has_text(record)))
    if lost.count and not any(map(_has_text, kept.values())):
        raise InputError(f"{out.path} answers another input: no row of {source.path} is the same; {START_AFRESH}")
    if lost.count:
        copy = out.save_copy("before")
        note(f"You changed or deleted what was {lost}. The earlier answers are kept in {copy}.", dim=False)

    def fitted(row: InputRow) -> Record:
        if row.number not in kept:
            return make_record(row, RowResult(error=_WAITING), out.hashes)
        return kept[row.number] | {"row": row.number, "id": row.id, "input_hash": hash_input(row)}

    out.rewrite(as_line(fitted(row)) for row in islice(source, max(kept, default=0)))


def _has_text(record: Record) -> bool:
    return record.get("text") is not None


def _under_these_options(out: OutputFile, settings: Mapping[str, Any]) -> Iterator[Record]:
    """Only the limit on new tokens may differ, upwards: an answer that ended below it is the same above it."""
    # The file holds only a hash of its options, but the longest answer that was cut off tells its limit.
    earlier = max((record["generated_tokens"] for record in out.records() if is_cut_off(record)), default=0)
    earlier_hash = hash_settings({**settings, "max_new_tokens": earlier})
    has_risen = (limit := settings.get("max_new_tokens")) is None or limit > earlier
    for record in out.records():
        if has_risen and record.get("settings_hash") == earlier_hash:
            record["settings_hash"] = out.hashes["settings_hash"]
            if is_cut_off(record):
                record |= {"finish_reason": None, "error": _WAITING}
        out.check_origin(record)
        yield record


class _Matcher:
    """Finds the record that answers a row. Each is given out once."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._by_hash: dict[str, deque[Record]] = defaultdict(deque)
        for record in records:
            self._by_hash[record["input_hash"]].append(record)
        self._numbers = sorted(record["row"] for record in self.untaken() if record["id"] == record["row"])
        self._last_number = self._trials = 0

    def untaken(self) -> Iterator[Record]:
        return chain.from_iterable(self._by_hash.values())

    def take(self, row: InputRow) -> Record | None:
        for input_hash in self._possible_hashes(row):
            if (records := self._by_hash.get(input_hash)) and not has_other_pictures(records[0], row):
                record = records.popleft()
                if record["id"] == record["row"]:
                    self._last_number = record["row"]
                    del self._numbers[bisect(self._numbers, record["row"]) - 1]
                return record
        return None

    def _possible_hashes(self, row: InputRow) -> Iterator[str]:
        """A row without an id was hashed with the number that it had then, most likely the one after the last found."""
        if row.id != row.number:
            yield hash_input(row)
            return
        numbers, start = self._numbers, bisect(self._numbers, self._last_number)
        for input_hash in hashes_with_numbers(row, (numbers[at] for at in range(start - len(numbers), start))):
            self._trials += 1
            if self._trials > _MAX_TRIALS:
                raise InputError(f"too many rows without an id have changed or moved; put them back, or {START_AFRESH}")
            yield input_hash
        yield hash_input(row)  # its own id may be its number by chance
