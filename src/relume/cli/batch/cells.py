"""Turns values into cells that a spreadsheet shows as they are."""

import json
import re
from typing import Any

EXCEL_CELL = 32_767  # in UTF-16 units; Excel spills the rest of a longer cell into others, formulas and all
_CUT = " [cut to fit Excel]"
_SIGN = r"[=+\-@\uff1d\uff0b\uff0d\uff20]"  # East Asian Excel also takes the wide ones
_FORMULA = re.compile(rf"[\t\r\n]|\s*{_SIGN}")
_CALL = re.compile(r"\w\(|\|")  # of a function, or of another program
_NEGATIVE_NUMBER = re.compile(r" *-(?=[.,]?\d)(\d*|\d{1,3}([.,]\d{3})+)([.,]\d+)?([eE][+-]?\d+)?%? *", re.ASCII)


def as_text(value: Any) -> str:
    """Of a JSON value."""
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_cell(value: Any, delimiter: str) -> str:
    """Never a formula."""
    text = as_text(value)
    if delimiter == ";" and isinstance(value, float):  # such an Excel would read 4.5 as the fourth of May
        text = text.replace(".", ",")
    if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text):
        text = f"'{text}"
    first, *others = re.split(r"(?<=[\r\n])", text)
    foreign = ",;".replace(delimiter, "")
    after_delimiter = f"(?<=[{foreign}])"
    return _guard(first, after_delimiter) + "".join(_guard(line, f"^|{after_delimiter}") for line in others)


def _guard(line: str, splits: str) -> str:
    """A program that expects another delimiter ignores our quotes, and begins cells at the pattern `splits`.

    Dashes and plus signs are common there in plain text, so they are guarded only where they could call something.
    """
    last_call = max((call.start() for call in _CALL.finditer(line)), default=-1)

    def guarded(start: re.Match[str]) -> str:
        return f"'{start[0]}" if start[0].endswith("=") or start.start() < last_call else start[0]

    return re.sub(rf'(?:{splits})[\s"]*{_SIGN}', guarded, line)


def fit_to_excel(text: str) -> str:
    units = text.encode("utf-16-le", "backslashreplace")
    if len(units) <= 2 * EXCEL_CELL:
        return text
    return units[: 2 * (EXCEL_CELL - len(_CUT))].decode("utf-16-le", "ignore") + _CUT
