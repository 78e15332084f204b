"""How many threads to run, and with which instructions."""

import os
from functools import cache
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from relume.backends.backend import Precision
from relume.backends.cores import default_threads
from relume.backends.cpu import _native
from relume.types.errors import ConfigError

_ROUNDS_TO_BF16 = "avx512-bf16"


def choose_instruction_set(precision: Precision | None = None) -> str:
    """The fastest that this CPU runs at this precision, unless RELUME_ISA names another."""
    runnable = _native.instruction_sets()
    if wanted := os.environ.get("RELUME_ISA", "").strip().lower():
        if wanted not in runnable:
            raise ConfigError(f"RELUME_ISA is {wanted!r}, but this CPU runs only {', '.join(runnable)}")
        runnable = [wanted]
    for name in runnable:
        if precision in (None, "bf16" if name == _ROUNDS_TO_BF16 else "f32"):
            return name
    cause = f"RELUME_ISA={wanted}" if wanted else "this CPU"
    raise ConfigError(f"{cause} has no products in {precision}; leave out precision (INFERENCE_PRECISION_HINT)")


@cache
def kernels_digest() -> str:
    """It tells builds apart, also those of one release."""
    return xxh3_128_hexdigest(Path(_native.__file__).read_bytes())


def choose_threads(requested: int | None) -> int:
    if requested is None:
        return default_threads()
    if not 1 <= requested <= _native.MAX_THREADS:
        raise ConfigError(f"threads must be from 1 to {_native.MAX_THREADS}, not {requested}")
    return requested
