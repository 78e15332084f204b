"""Turns values into cells that a spreadsheet shows as they are."""

import json
import re
from typing import Any

EXCEL_CELL = 32_767  # in UTF-16 units; Excel spills the rest of a longer cell into others, formulas and all
_CUT = " [cut to fit Excel]"
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # East Asian Excel also takes the wide signs
_NEGATIVE_NUMBER = re.compile(r" *-(?=[.,]?\d)(\d*|\d{1,3}([.,]\d{3})+)([.,]\d+)?([eE][+-]?\d+)?%? *", re.ASCII)


def as_text(value: Any) -> str:
    """Of a JSON value."""
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_cell(value: Any, decimal_comma: bool) -> str:
    """Never a formula. An Excel that writes decimal commas would read 4.5 as the fourth of May."""
    text = as_text(value)
    if decimal_comma and isinstance(value, float):
        text = text.replace(".", ",")
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def fit_to_excel(text: str) -> str:
    units = text.encode("utf-16-le", "backslashreplace")
    if len(units) <= 2 * EXCEL_CELL:
        return text
    return units[: 2 * (EXCEL_CELL - len(_CUT))].decode("utf-16-le", "ignore") + _CUT
