"""GBNF, llama.cpp's notation for grammars, as Lark.

llguidance reads the longest terminal that it can and never steps back, so `word "s"` would not end if `word` were one.
A grammar without recursion therefore becomes a single terminal, which is exact, and also quickest.
"""

import json
import re
from collections import deque
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

_PIECE = re.compile(
    r"""
      (?P<blank>\s+|\#[^\r\n]*)
    | (?P<rule>[\w-]++)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<text>(?:\\.|[^"\\])*+)"
    | \[(?P<characters>(?:\\.|[^]\\])*+)\]
    | (?P<repeat>[*+?]|\{\s*[0-9]+\s*(?:,\s*[0-9]*+\s*)?\})
    | (?P<sign>[.|()])
    | (?P<fault>.)
    """,
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|\\?."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {sign: sign for sign in '\\"[]-'}
_ANY, _EMPTY = r"/[\s\S]/", '""'
_Piece = re.Match[str]


def gbnf_as_lark(grammar: str) -> str:
    """Raises ValueError."""
    root, rules = gbnf_rules(grammar)
    return "\n".join(f"{name}: {rule}" for name, rule in {"start": root, **rules}.items())


def gbnf_rules(grammar: str, prefix: str = "r") -> tuple[str, dict[str, str]]:
    """The root's name, which is in capitals if it is a terminal, and all rules by name. Raises ValueError."""
    rules = _read_rules(grammar)
    regular = _without_recursion(rules)
    names = {name: f"{prefix.upper() if name in regular else prefix}{number}" for number, name in enumerate(rules)}
    written = {}
    for name, pieces in rules.items():
        written[names[name]] = _choice(pieces, names)
        if pieces:
            raise _fault(pieces[0], "this ) closes nothing")
    return names["root"], written


def _read_rules(grammar: str) -> dict[str, deque[_Piece]]:
    rules: dict[str, deque[_Piece]] = {}
    body = None
    for piece in _PIECE.finditer(grammar):
        if piece["rule"]:
            body = rules[piece["rule"]] = deque()
        elif not piece["blank"]:
            if body is None or piece["fault"]:
                raise _fault(piece, "a rule must begin with a name and ::=" if body is None else "this is not GBNF")
            body.append(piece)
    if "root" not in rules:
        raise ValueError("it has no rule `root`")
    for pieces in rules.values():
        for piece in pieces:
            if piece["name"] and piece["name"] not in rules:
                raise _fault(piece, "no rule has this name")
    return rules


def _without_recursion(rules: dict[str, deque[_Piece]]) -> set[str]:
    """The rules that lead to no cycle."""
    order = TopologicalSorter({name: [each["name"] for each in body if each["name"]] for name, body in rules.items()})
    with suppress(CycleError):  # it still hands out all that no cycle blocks
        order.prepare()
    found: set[str] = set()
    while ready := order.get_ready():
        found.update(ready)
        order.done(*ready)
    return found


def _choice(pieces: deque[_Piece], names: dict[str, str]) -> str:
    """Takes the pieces up to a closing parenthesis, or all."""
    branches: list[list[str]] = [[]]
    while pieces and pieces[0]["sign"] != ")":
        piece, items = pieces.popleft(), branches[-1]
        if piece["sign"] == "|":
            branches.append([])
        elif piece["sign"] == "(":
            inner = _choice(pieces, names)
            items.append(f"({inner})" if " " in inner else inner)  # llguidance takes only some 30 levels
            if not pieces:
                raise _fault(piece, "this ( is not closed")
            pieces.popleft()
        elif piece["repeat"]:
            if not items:
                raise _fault(piece, "there is nothing to repeat")
            items[-1] = _repeated(items[-1], "".join(piece["repeat"].split()))
        else:
            items.append(names[piece["name"]] if piece["name"] else _terminal(piece))
    return " | ".join(" ".join(items) or _EMPTY for items in branches)


def _repeated(item: str, times: str) -> str:
    if times in ("{0}", "{0,0}"):
        return _EMPTY
    return f"({item}){times}" if item[-1] in "*+?}" else item + times


def _terminal(piece: _Piece) -> str:
    if piece["text"] is not None:
        return json.dumps("".join(_read(each, piece) for each in re.findall(_CHARACTER, piece["text"], re.DOTALL)))
    if (listed := piece["characters"]) in (None, "^"):
        return _ANY
    ranges = (
        "-".join(f"\\x{{{ord(_read(end, piece)):x}}}" for end in ends if end)
        for ends in _RANGE.findall(listed.removeprefix("^"))
    )
    return f"/[{'^' * listed.startswith('^')}{''.join(ranges)}]/"


def _read(character: str, piece: _Piece) -> str:
    if len(character) == 1:
        return character
    if len(character) > 2:
        return chr(int(character[2:], 16))
    if character[1] not in _ESCAPES:
        raise _fault(piece, f"the escape {character} is unknown or incomplete")
    return _ESCAPES[character[1]]


def _fault(piece: _Piece, problem: str) -> ValueError:
    line = piece.string.count("\n", 0, piece.start()) + 1
    return ValueError(f"in line {line}, at {piece.string[piece.start() : piece.start() + 20]!r}: {problem}")
