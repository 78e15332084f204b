"""What each filter, test, method and operator costs. A price is paid before the work, with the same arguments.

A filter and a method of one name share a price. One that is not listed is taken to be quadratic.
"""

import re
from collections.abc import Callable, Sized
from typing import Any

from relume.text.sandbox.meter import COPIED_PER_STEP, ITEM, ITEM_STEPS, Meter

Price = Callable[..., None]  # takes the meter, then the operation's own arguments

_CHANGED_PER_STEP = 16  # characters, where native code looks at each
_WIDTHS = re.compile(r"[%)][-+ #0]*(\d*)(?:\.(\d*))?")
_LINE_ENDS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_SEQUENCES = (str, list, tuple)


def price_of(name: str) -> Price:
    return _PRICES.get(name, _quadratic)


def write(meter: Meter, size: int) -> None:
    meter.allow(size)
    meter.spend(size // _CHANGED_PER_STEP)


def _length(value: Any) -> int:
    return len(value) if isinstance(value, Sized) else 0


def _extent(meter: Meter, value: Any) -> int:
    """Of an argument that may be a width, or the text to fill it with."""
    return abs(value) if isinstance(value, int) else meter.weigh(value)


def _items(meter: Meter, count: int) -> None:
    meter.allow(count * ITEM)
    meter.spend(count * ITEM_STEPS)


def _quadratic(meter: Meter, value: Any = None, /, *args: Any, **options: Any) -> None:
    others = (*args, *options.values())
    size = meter.weigh(value) + sum(map(meter.weigh, others))
    meter.spend(size * (ITEM_STEPS + max(map(_length, (value, *others))) // _CHANGED_PER_STEP))
    write(meter, size * (1 + sum(_extent(meter, each) for each in others)))


def _linear(meter: Meter, /, *args: Any, **options: Any) -> None:
    write(meter, sum(map(meter.weigh, (*args, *options.values()))))


def _linear_in_python(meter: Meter, value: Any) -> None:
    meter.spend(meter.weigh(value) * 4)


def _reads_arguments(meter: Meter, _: Any, /, *args: Any) -> None:
    _linear(meter, *args)


def _looks_up(meter: Meter, _: Any, key: Any, default: Any = None) -> None:
    compare(meter, key)


def _each_item(meter: Meter, value: Any, /, *args: Any, **options: Any) -> None:
    """The filter or test that it applies pays for itself. A text among the arguments may be a path of attributes."""
    count = _length(value)
    _items(meter, count)
    _linear(meter, *args, **options)
    meter.spend(count * sum(len(each) for each in (*args, *options.values()) if isinstance(each, str)))


def _groups(meter: Meter, value: Any, /, *args: Any, **options: Any) -> None:
    counts = (abs(each) for each in (*args, *options.values()) if isinstance(each, int))
    _items(meter, 2 * (_length(value) + sum(counts)))


def _sorts(meter: Meter, value: Any, /, *args: Any, **options: Any) -> None:
    _each_item(meter, value, *args, **options)
    keys = 1 + sum(each.count(",") for each in (*args, *options.values()) if isinstance(each, str))
    write(meter, size := keys * (meter.weigh(value) + _length(value) * meter.weigh(options.get("default"))))
    meter.spend(size // _CHANGED_PER_STEP * _length(value).bit_length())


def _pads(meter: Meter, value: Any, width: Any = 80, fill: Any = " ") -> None:
    write(meter, meter.weigh(value) + _extent(meter, width))


def _indents(meter: Meter, s: Any, width: Any = 4, first: Any = False, blank: Any = False) -> None:
    lines = 1 + sum(map(_text(meter, s).count, _LINE_ENDS))
    _items(meter, lines)
    write(meter, meter.weigh(s) + lines * _extent(meter, width))


def _text(meter: Meter, value: Any) -> str:
    write(meter, meter.weigh(value))
    return str(value)


def _replaces(meter: Meter, s: Any, old: Any, new: Any, count: Any = None) -> None:
    text, old, new = _text(meter, s), _text(meter, old), _text(meter, new)
    found = text.count(old)
    write(meter, len(text) + len(new) * (min(found, count) if isinstance(count, int) and count >= 0 else found))


def _scans(meter: Meter, value: Any, /, *args: Any, **options: Any) -> None:
    """Stripping, and searching from the right, may compare each character with all of the argument."""
    sought = sum(map(meter.weigh, (*args, *options.values())))
    meter.spend(meter.weigh(value) * (1 + sought // 8) // _CHANGED_PER_STEP + sought // _CHANGED_PER_STEP)


def _splits(meter: Meter, text: str, sep: Any = None, maxsplit: int = -1) -> None:
    _scans(meter, text, sep or "")
    pieces = text.count(sep) if sep else len(text) // 8  # a guess for words, which is four times too low at worst
    _items(meter, pieces if maxsplit < 0 else min(pieces, maxsplit))


def _splits_lines(meter: Meter, text: str, keepends: Any = False) -> None:
    _indents(meter, text, 0)


def _joins(meter: Meter, value: Any, d: Any = "", attribute: Any = None) -> None:
    _each_item(meter, value, attribute)
    write(meter, meter.weigh(value) + _length(value) * len(_text(meter, d)))


def _joins_with(meter: Meter, separator: str, items: Any) -> None:
    _joins(meter, items, separator)


def _to_json(
    meter: Meter, value: Any, ensure_ascii: Any = False, indent: Any = None, separators: Any = None, sort_keys: Any = 0
) -> None:
    size, step, gap = meter.weigh(value), _extent(meter, indent or 0), sum(map(meter.weigh, separators or ()))
    level, depth = [value], 0
    while (step or gap) and level:
        depth += 1
        size += len(level) * (2 * depth * step + gap)
        meter.spend(len(level) * (ITEM_STEPS + depth))
        level = [item for each in level for item in _children(each)]
    write(meter, size)


def _children(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()


def _pretty_prints(meter: Meter, value: Any) -> None:
    size = meter.weigh(value)
    write(meter, size * size // ITEM)  # each line may be indented by a long key
    meter.spend(size * ITEM)


def _translates(meter: Meter, text: str, table: Any) -> None:
    write(meter, len(text) * (1 + meter.weigh(table)))


def _formats(meter: Meter, value: Any, /, *args: Any, **options: Any) -> None:
    _remainder(meter, _text(meter, value), options or args)


def compare(meter: Meter, left: Any, right: Any = None) -> None:
    """Comparing ends with the smaller side, so either one bounds it."""
    meter.spend(meter.weigh(left) // COPIED_PER_STEP)


def search(meter: Meter, value: Any, seq: Any) -> None:
    if isinstance(seq, str):
        meter.spend(len(seq) // _CHANGED_PER_STEP)
    else:
        places = 1 if isinstance(seq, dict) else 1 + _length(seq)
        meter.spend(places * (COPIED_PER_STEP + meter.weigh(value)) // COPIED_PER_STEP)


def _add(meter: Meter, left: Any, right: Any) -> None:
    if isinstance(left, _SEQUENCES) and isinstance(right, _SEQUENCES):
        meter.allow((len(left) + len(right)) * (1 if isinstance(left, str) else ITEM))
        if type(left) is not type(right):  # beside a text marked as safe, the other is escaped
            _linear(meter, left, right)


def _subtract(meter: Meter, left: Any, right: Any) -> None:
    if isinstance(left, Sized) or isinstance(right, Sized):  # a dict's keys are a set
        _quadratic(meter, left, right)


def _multiply(meter: Meter, left: Any, right: Any) -> None:
    for sequence, times in ((left, right), (right, left)):
        if isinstance(sequence, _SEQUENCES) and isinstance(times, int):
            meter.allow(len(sequence) * times * (1 if isinstance(sequence, str) else ITEM))


def _divide(meter: Meter, left: Any, right: Any) -> None:
    if isinstance(left, int):
        meter.allow_number(left.bit_length())


def _power(meter: Meter, base: Any, exponent: Any) -> None:
    if isinstance(base, int) and isinstance(exponent, int):
        meter.allow_number(max(abs(base).bit_length() - 1, 0) * max(exponent, 0) + exponent.bit_length())


def _remainder(meter: Meter, left: Any, right: Any = 2) -> None:
    if not isinstance(left, str):
        return _divide(meter, left, right)
    _items(meter, left.count("%") + left.count(")"))
    widths = sum(int(digits[:20] or 0) for pair in _WIDTHS.findall(left) for digits in pair)
    if "*" in left and isinstance(right, tuple):
        widths += sum(abs(each) for each in right if isinstance(each, int))
    uses = 1 if isinstance(right, tuple) else left.count("%")  # a name can be used again and again
    return write(meter, len(left) + widths + uses * meter.weigh(right))


def _free(meter: Meter, /, *args: Any, **options: Any) -> None:
    """It takes the same time whatever it is given."""


OPERATORS: dict[str, Price] = {
    "+": _add,
    "-": _subtract,
    "*": _multiply,
    "/": _divide,
    "//": _divide,
    "%": _remainder,
    "**": _power,
}
# These only hand on what they are given, or tell its kind, and so run unmetered.
FREE_FILTERS = frozenset({"count", "d", "default", "first", "last", "length"})
FREE_TESTS = frozenset(
    {"boolean", "callable", "defined", "escaped", "false", "float", "integer", "iterable", "mapping", "none", "number"}
    | {"sameas", "sequence", "string", "true", "undefined"}
)
_NAMES: dict[Price, str] = {
    _free: "keys values range namespace cycler joiner cycle next reset",
    _linear: "abs capitalize casefold copy e escape float forceescape int isalnum isalpha isascii isdecimal isdigit "
    "islower isnumeric isspace isupper lower partition raise_exception removeprefix removesuffix safe string "
    "swapcase truncate upper",
    _linear_in_python: "title wordcount",
    _reads_arguments: "startswith endswith changed",
    _looks_up: "get",
    _each_item: "items list map reject rejectattr reverse select selectattr",
    _groups: "batch slice",
    _sorts: "dictsort groupby max min sort",
    _pads: "center ljust rjust zfill",
    _indents: "indent",
    _replaces: "replace",
    _scans: "count find index lstrip rfind rindex rpartition rstrip strip trim",
    _splits: "split rsplit",
    _splits_lines: "splitlines",
    _joins: "join",
    _joins_with: "str.join",
    _to_json: "tojson",
    _pretty_prints: "pprint",
    _translates: "translate",
    _formats: "format",
    _remainder: "divisibleby even odd",
    compare: "== != < <= > >= eq equalto ge greaterthan gt le lessthan lt ne",
    search: "in",
}
_PRICES = {name: price for price, names in _NAMES.items() for name in names.split()}
