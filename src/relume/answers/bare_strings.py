"""What a schema asks of a string, as patterns of a grammar, for strings that are written without JSON's escapes."""

import re
from collections.abc import Iterator, Sequence

from relume.answers.parameters import Alternative
from relume.sampling.structure import limits
from relume.sampling.structure.keywords import quote
from relume.sampling.structure.scalars import without_lookaheads

ANY_TEXT = "(?s:.*)"

_PIECE = re.compile(r"\\.|\[(?:\\.|[^]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_UNENFORCEABLE = re.compile(r"[$^]|\\[bB1-9]|\(\?<?[=!]")
_ASCII_CLASSES = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}  # as JSON Schema means them

_DAY = "(0[1-9]|1[0-9]|2[0-8])"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DATE = f"([0-9]{{4}}-((0[1-9]|1[0-2])-{_DAY}|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_GROUP = "[0-9a-fA-F]{1,4}"
_SHORT_IPV6 = (f"({_GROUP}(:{_GROUP}){{0,{before}}})?::({_GROUP}(:{_GROUP}){{0,{5 - before}}})?" for before in range(6))
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+W|{_HOURS}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_HOURS})?)",
    "email": rf"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *_SHORT_IPV6]),
    "uri": "[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def string_patterns(alternative: Alternative, strict: bool) -> list[str]:
    """The whole string must match each. Raises ValueError.

    Only a strict tool's `pattern` counts, since whether llguidance takes one is found only when it is too late.
    """
    patterns = []
    for member in alternative:
        least, most = int(member.get("minLength", 0)), int(member.get("maxLength", limits.UNREACHABLE_COUNT))
        if least or most < limits.UNREACHABLE_COUNT:
            patterns.append(f"(?s:.{{{least},{most if most < limits.UNREACHABLE_COUNT else ''}}})")
        if "pattern" in member:
            patterns += map(_anchored, without_lookaheads(member["pattern"])) if strict else ()
        elif member.get("format") in _FORMATS:
            patterns.append(_FORMATS[member["format"]])
    return patterns


def holding(tags: Sequence[str]) -> str:
    """Any text with one of the tags in it."""
    escaped = (re.sub(r"[][|.*+?(){}^$\\]", r"\\\g<0>", tag) for tag in tags)
    return f"{ANY_TEXT}({'|'.join(escaped)}){ANY_TEXT}"


def regex(pattern: str) -> str:
    """As Lark writes it."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    return "/" + re.sub(r"\\.|[/\n\r]", lambda match: escapes.get(match[0], match[0]), pattern) + "/"


def _anchored(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string."""
    choices = []
    for pieces in _outer_choices(pattern):
        starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        inner = pieces[starts : len(pieces) - ends]
        if any(map(_UNENFORCEABLE.fullmatch, inner)):
            raise ValueError(
                f"the pattern {quote(pattern)} cannot be enforced; "
                "write it without lookarounds, backreferences, word boundaries and inner anchors"
            )
        text = "".join(_ASCII_CLASSES.get(piece, piece) for piece in inner)
        choices.append(f"{'' if starts else ANY_TEXT}(?:{text}){'' if ends else ANY_TEXT}")
    return "|".join(choices)


def _outer_choices(pattern: str) -> Iterator[list[str]]:
    pieces: list[str] = []
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += piece.startswith("(") - (piece == ")")
        if piece == "|" and not depth:
            yield pieces
            pieces = []
        else:
            pieces.append(piece)
    yield pieces
