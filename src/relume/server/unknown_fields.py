"""Fields that the server does not read: telling a slip from another program's field, and naming those passed over."""

import logging
import re
from collections.abc import Iterable, Sequence
from os.path import commonprefix
from urllib.parse import quote

logger = logging.getLogger("relume")

NAME_CHARACTERS = 64  # of a field's name, as far as it is ever repeated
_HEADER = b"x-relume-ignored"
_HEADER_CHARACTERS = 2000  # nginx takes 4 kB of headers in all
_LOGGED_NAMES = 1024


def meant_name(name: str, known: Iterable[str]) -> str | None:
    """The known name that this one misspells: in case or separators, by a swap, or in one short stretch."""
    given = _letters(name[:NAME_CHARACTERS])
    slips = {candidate: _slip(given, _letters(candidate)) for candidate in known}
    near = [candidate for candidate, letters in slips.items() if letters <= len(candidate) // 4]
    return min(near, key=slips.__getitem__, default=None)


def _slip(given: str, right: str) -> int:
    """The letters between what both begin with and what both end with. A swap of two counts as one."""
    for _ in ("beginning", "end"):
        shared = len(commonprefix([given, right]))  # noqa: RUF071 - these are no paths
        given, right = given[shared:][::-1], right[shared:][::-1]
    return 1 if len(right) == 2 and given == right[::-1] else max(len(given), len(right))


def _letters(name: str) -> str:
    return re.sub("[-_ ]", "", name.lower())


def ignored_header(names: Sequence[str]) -> list[tuple[bytes, bytes]]:
    """No header for no names. Those that do not fit are counted."""
    shown, length = list[str](), 0
    for name in map(_escaped, names):
        if (length := length + len(name) + 2) > _HEADER_CHARACTERS:
            shown.append(f"and {len(names) - len(shown)} more")
            break
        shown.append(name)
    return [(_HEADER, ", ".join(shown).encode())] if shown else []


def _escaped(name: str) -> str:
    """A client chose the name, so it must not be able to end a header, forge a line or steer a terminal."""
    return quote(name, safe="[]")


class IgnoredLog:
    """Names each field once in the server's life."""

    def __init__(self) -> None:
        self._named: set[str] = set()

    def note(self, names: Sequence[str]) -> None:
        new = [name for name in names if name not in self._named][: _LOGGED_NAMES - len(self._named)]
        if new:
            self._named.update(new)
            last = "; further ones will not be logged" * (len(self._named) == _LOGGED_NAMES)
            logger.warning("A request has fields without effect here: %s%s", ", ".join(map(_escaped, new)), last)
