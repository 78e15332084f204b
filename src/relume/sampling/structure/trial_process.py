"""The program that tries a grammar out, within limits. `trial.py` starts it."""

import json
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from relume.sampling.structure import limits
from relume.sampling.structure.source import parser_limits, translate
from relume.sampling.structure.stacks import on_stack

READY = b"ready\n"


def main() -> None:
    """Reads [kind, text, seconds]. Writes READY, and then a source or an error unless it dies."""
    kind, text, seconds = json.load(sys.stdin.buffer)
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, limits.COMPILE_BYTES)):
        with suppress(ValueError, OSError):  # it is lower already, or this is macOS, where only time bounds memory
            resource.setrlimit(limit, (most, most))
    sys.stdout.buffer.write(READY)
    sys.stdout.buffer.flush()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, even in native code
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, seconds)
    outcome = on_stack(limits.STACK_BYTES, lambda: _try(kind, text))
    signal.setitimer(signal.ITIMER_PROF, 0)
    sys.stdout.write(json.dumps(outcome))


def _try(kind: str, text: str) -> dict[str, Any]:
    try:
        source = translate(kind, text)
        matcher = LLMatcher(LLTokenizer("byte"), source.without_tokens(), log_level=0, limits=parser_limits(source))
        if matcher.is_error():
            raise ValueError(matcher.get_error())
    except ValueError as error:
        return {"error": str(error)}
    return {"source": source}
