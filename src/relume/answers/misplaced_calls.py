"""Calls that stand where none should. They count only if nothing else follows, since they might be examples."""

from relume.answers.formats.base import Schemas, ToolFormat
from relume.answers.formats.json_calls import close_fence, open_fence, read_untagged
from relume.answers.scanner import NoCallError, Parsing, Scanner
from relume.answers.tools import ToolCall


def fenced_or_untagged(scanner: Scanner, form: ToolFormat, tools: Schemas) -> Parsing[list[ToolCall]]:
    """An answer that is a block of code with calls in it, or the JSON of a call without its tags."""
    yield from open_fence(scanner)
    calls = (yield from _row(scanner, form, tools)) or (yield from read_untagged(scanner, tools))
    yield from close_fence(scanner)
    yield from _end(scanner)
    return calls


def in_thought(scanner: Scanner, form: ToolFormat, tools: Schemas, closer: str) -> Parsing[list[ToolCall]]:
    """Calls that a model went on to without closing its thought."""
    start = scanner.mark()
    calls = yield from _row(scanner, form, tools)
    if closer in scanner.taken(start):  # the thought ended within a draft of a call
        raise NoCallError
    yield from scanner.take(closer)
    yield from _end(scanner)
    return calls


def _row(scanner: Scanner, form: ToolFormat, tools: Schemas) -> Parsing[list[ToolCall]]:
    calls = []
    while (yield from scanner.peek(*form.openers)):
        calls += yield from form.parse(scanner, tools)
        yield from scanner.blanks()
    return calls


def _end(scanner: Scanner) -> Parsing[None]:
    yield from scanner.blanks()
    if not (yield from scanner.has_stopped()):
        raise NoCallError
