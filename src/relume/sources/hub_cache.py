"""The hub's usual cache on disk, read without importing its client.

It keeps a snapshot for each commit, with only the files that were fetched at that commit, and each revision's latest
commit. Relume adds a note for each commit: all of the repository's files, and the revisions that have meant it.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_PREFIX = "models--"
_NOTES = ".relume"
_NOTE_VERSION = 1


def cache_folder() -> Path:
    """Where `huggingface_hub` keeps downloads, worked out as it documents."""
    home = os.getenv("HF_HOME") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(folder)).expanduser()


def cached_repositories() -> list[str]:
    return sorted(path.name.removeprefix(_PREFIX).replace("--", "/") for path in cache_folder().glob(f"{_PREFIX}*--*"))


@dataclass(frozen=True)
class Snapshot:
    path: Path
    held: frozenset[str]
    listing: frozenset[str] | None  # all files of the commit; None if another program fetched it
    revisions: frozenset[str]  # that mean this commit, or once did

    @property
    def commit(self) -> str:
        return self.path.name

    @property
    def is_of_unknown_revision(self) -> bool:
        """A listing without revisions means that the commit was asked for by its hash."""
        return not (self.revisions or self.listing)

    def answers_to(self, revision: str) -> bool:
        is_hash = re.fullmatch("[0-9a-f]{7,40}", revision)
        return revision in self.revisions or bool(is_hash and self.commit.startswith(revision))

    def file(self, name: str) -> Path:
        if name not in self.held:
            raise FileNotFoundError(name)
        return self.path / name


class CachedRepository:
    def __init__(self, repository: str) -> None:
        self._root = cache_folder() / f"{_PREFIX}{repository.replace('/', '--')}"

    def snapshots(self, revision: str) -> list[Snapshot]:
        """All of them: first the one that `revision` last meant, and then the most recently fetched."""
        refs, ranked = self._refs(), []
        for path in self._root.glob("snapshots/*"):
            with suppress(OSError):
                files, revisions = self._read_note(path.name)
                revisions |= {name for name, commit in refs.items() if commit == path.name}
                snapshot = Snapshot(path, _files_under(path), files, revisions)
                ranked.append(((refs.get(revision) == path.name, path.stat().st_mtime_ns, path.name), snapshot))
        return [snapshot for _, snapshot in sorted(ranked, key=lambda pair: pair[0], reverse=True)]

    def held_at(self, commit: str) -> frozenset[str]:
        return _files_under(self._root / "snapshots" / commit)

    def remember(self, revision: str, commit: str, files: frozenset[str]) -> None:
        """Note that `revision` now means this commit. What was fetched under it before stays in reach."""
        with suppress(OSError):  # a read-only cache still serves its files
            if commit.startswith(revision) and len(revision) >= 7:
                self._write_note(commit, files, frozenset())
                return
            if (former := self._refs().get(revision, commit)) != commit:
                self._write_note(former, None, frozenset([revision]))
            self._write_note(commit, files, frozenset([revision]))
            self._replace(self._root / "refs" / revision, commit)

    def lend_listing(self, snapshot: Snapshot, files: frozenset[str]) -> None:
        """Give a snapshot the listing of a later commit, to spare asking for it again."""
        with suppress(OSError):
            self._write_note(snapshot.commit, files, snapshot.revisions)

    def _refs(self) -> dict[str, str]:
        refs = {}
        for name in _files_under(self._root / "refs"):
            with suppress(OSError, ValueError):
                if (commit := (self._root / "refs" / name).read_text(encoding="ascii").strip()).isalnum():
                    refs[name] = commit
        return refs

    def _read_note(self, commit: str) -> tuple[frozenset[str] | None, frozenset[str]]:
        """One that is damaged, or of another version, counts as none."""
        match self._note(commit):
            case {"version": version, "files": list(files), "revisions": list(revisions)} if version == _NOTE_VERSION:
                if all(isinstance(text, str) for text in files + revisions):
                    return frozenset(files) or None, frozenset(revisions)
        return None, frozenset()

    def _note(self, commit: str) -> Any:
        with suppress(OSError, ValueError, RecursionError):
            return json.loads((self._root / _NOTES / f"{commit}.json").read_bytes())
        return None

    def _write_note(self, commit: str, files: frozenset[str] | None, revisions: frozenset[str]) -> None:
        match self._note(commit):
            case {"version": int(version)} if version > _NOTE_VERSION:
                return  # a later release shares this cache
        known_files, known_revisions = self._read_note(commit)
        note = {
            "version": _NOTE_VERSION,
            "files": sorted(files or known_files or ()),
            "revisions": sorted(revisions | known_revisions),
        }
        self._replace(self._root / _NOTES / f"{commit}.json", json.dumps(note))

    def _replace(self, path: Path, text: str) -> None:
        """In one step, since other processes may be reading it."""
        from tempfile import TemporaryDirectory

        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self._root) as scratch:
            (draft := Path(scratch, "draft")).write_text(text, encoding="ascii")
            draft.replace(path)


def _files_under(folder: Path) -> frozenset[str]:
    return frozenset(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
