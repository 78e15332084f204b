"""Holds the new answers to failed rows, so that a crash loses none before the output file is written again."""

import json
from pathlib import Path

from relume.cli.batch.records import Record, as_line
from relume.cli.writing_errors import writing_to
from relume.types.errors import InputError

_OPENING = b'{"relume_retry":1,'


class RetryJournal:
    """An entry names the record that it replaces by its hash, so one left over from another output does nothing."""

    def __init__(self, output: Path) -> None:
        self.path = output.with_name(f"{output.name}.retry")

    def add(self, replaces: str, record: Record) -> None:
        with writing_to(self.path), self.path.open("ab") as file:
            file.write(as_line({"relume_retry": 1, "replaces": replaces, "record": record}))

    def read(self) -> dict[str, Record]:
        records = {}
        with self.path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n") and is_torn(line, _OPENING):
                    break
                try:
                    entry = json.loads(line if line.startswith(_OPENING) else b"")
                    records[entry["replaces"]] = entry["record"]
                except (ValueError, LookupError, TypeError):
                    raise InputError(f"{self.path} is damaged, or is not from this release; move it away") from None
        return records


def is_torn(last_line: bytes, opening: bytes) -> bool:
    """Whether it is the start of one of our lines. A power cut can leave zeros in place of the last bytes."""
    return opening.startswith(last_line.rstrip(b"\0")[: len(opening)])
