"""Reads a value in JSON, in Python or in Gemma's notation, and forgives the slips that leave its meaning clear."""

import json
import re
from typing import Any

from relume.answers.scanner import NoCallError, Parsing, Scanner, finished, scanner_of

GEMMA_QUOTE = '<|"|>'
CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}

_DEEPEST = 90  # a chat template takes back no more
_QUOTES = (GEMMA_QUOTE, '"""', "'''", '"', "'")
_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_WORD = re.compile(r"[\w.+-]*")
BARE_KEY = re.compile(r"""[^:,{}<"'\\\n]*""")
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-fA-F]{2}|\\U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|\\[\"'\\/bfnrt]")


def read_value(scanner: Scanner, closer: str = "", depth: int = 0) -> Parsing[Any]:
    """Brackets may be left open before `closer`, which ends the call, or where the model has stopped."""
    yield from scanner.blanks()
    if quote := (yield from scanner.take(*_QUOTES)):
        return (yield from _string(scanner, quote))
    if not (bracket := (yield from scanner.take(*_BRACKETS))):
        return _scalar((yield from scanner.run(_WORD)))
    if depth == _DEEPEST:
        raise NoCallError
    items: list[Any] = []
    while True:
        yield from scanner.blanks()
        if (yield from scanner.take(_BRACKETS[bracket])):
            break
        key = (yield from _key(scanner)) if bracket == "{" else None
        items.append((key, (yield from read_value(scanner, closer, depth + 1))))
        yield from scanner.blanks()
        if not (yield from scanner.take(",")):
            if not ((yield from scanner.peek(closer)) or (yield from scanner.has_stopped())):
                yield from scanner.expect(_BRACKETS[bracket])
            break
    return dict(items) if bracket == "{" else [value for _, value in items]


def value_of(text: str) -> Any:
    """The one value that is all of this text."""
    value = finished(read_value(scanner := scanner_of(text)))
    if scanner.rest.strip():
        raise NoCallError
    return value


def unescaped(text: str) -> str:
    """A backslash that escapes nothing, as in a regex, stays."""
    return _ESCAPE.sub(_escaped_text, text)


def _escaped_text(match: re.Match[str]) -> str:
    escape = match[0]
    if escape[1] in "xU":
        return chr(int(escape[2:], 16))
    return "'" if escape == "\\'" else str(json.loads(f'"{escape}"'))


def _string(scanner: Scanner, quote: str) -> Parsing[str]:
    if quote == GEMMA_QUOTE:  # it has no escapes
        text = yield from scanner.until(quote)
        yield from scanner.take(quote)
        return text
    start = scanner.mark()
    while True:
        yield from scanner.until(quote, "\\")
        end = scanner.mark()
        if (yield from scanner.take(quote, "\\")) == quote:
            return unescaped(scanner.taken(start, end))
        yield from scanner.character()


def _key(scanner: Scanner) -> Parsing[str]:
    if quote := (yield from scanner.take(*_QUOTES)):
        key = yield from _string(scanner, quote)
        yield from scanner.blanks()
    elif not (key := (yield from scanner.run(BARE_KEY)).strip()):
        raise NoCallError
    yield from scanner.expect(":")
    return key


def _scalar(word: str) -> Any:
    try:
        return CONSTANTS[word] if word in CONSTANTS else json.loads(word)
    except ValueError:
        raise NoCallError from None
