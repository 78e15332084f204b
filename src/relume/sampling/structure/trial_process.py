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
    """Reads [kind, text, vocabulary size, seconds]. Writes READY, and then a source or an error unless it dies."""
    kind, text, vocab_size, seconds = json.load(sys.stdin.buffer)
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, limits.COMPILE_BYTES)):
        with suppress(ValueError, OSError):  # it is lower already, or this is macOS, where only time bounds memory
            resource.setrlimit(limit, (most, most))
    vocabulary = LLTokenizer("byte", n_vocab=max(vocab_size, 512))
    sys.stdout.buffer.write(READY)
    sys.stdout.buffer.flush()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, even in native code
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, seconds)
    outcome = on_stack(limits.STACK_BYTES, lambda: _try(kind, text, vocabulary))
    signal.setitimer(signal.ITIMER_PROF, 0)
    sys.stdout.write(json.dumps(outcome))


def _try(kind: str, text: str, vocabulary: LLTokenizer) -> dict[str, Any]:
    try:
        source = translate(kind, text)
        matcher = LLMatcher(vocabulary, source.text, log_level=0, limits=parser_limits())
        # It may only have named a token of the real vocabulary, and validation passes those over.
        if matcher.is_error() and (error := LLMatcher.validate_grammar(source.text, limits=parser_limits())):
            raise ValueError(error)
    except ValueError as error:
        return {"error": str(error)[:2000]}
    return {"source": source}
