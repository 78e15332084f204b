"""Lets slow work end early once nobody waits for its result, since a thread cannot be stopped from outside."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from relume.types.errors import RelumeError

_Result = TypeVar("_Result")
_IS_ABANDONED: ContextVar[Callable[[], bool]] = ContextVar("is_abandoned", default=lambda: False)


class _Abandoned(BaseException):
    """No `Exception`, so that nothing on the way takes it for the work's own failure, and remembers that."""


def run_unless_abandoned(work: Callable[[], _Result], is_abandoned: Callable[[], bool]) -> _Result:
    """Raises RelumeError if `work` calls `stop_if_abandoned` once that is so."""
    before = _IS_ABANDONED.set(is_abandoned)
    try:
        return work()
    except _Abandoned:
        raise RelumeError("the request has ended") from None
    finally:
        _IS_ABANDONED.reset(before)


def stop_if_abandoned() -> None:
    if _IS_ABANDONED.get()():
        raise _Abandoned
