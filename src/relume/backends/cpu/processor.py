"""How kernels are run: with which instructions, on how many threads, and with which settings."""

from collections import defaultdict
from typing import NamedTuple

from relume.backends.cpu import _native

AVX512_WITH_VNNI = ("avx512", "avx512-bf16")


class Tuning(NamedTuple):
    """The settings of a matrix product that change no bit. csrc/kernels/tuning.h explains them."""

    streams: int
    near_bytes: int
    far_bytes: int
    far_attempts: int
    streamed_tiles: int
    tile_tokens: int
    span_tokens: int
    share_loads: int

    def describe(self) -> str:
        near = [f"{self.near_bytes} bytes ahead into L1"] if self.near_bytes else []
        far = [f"{self.far_bytes} bytes ahead into L2 (x{self.far_attempts})"] if self.far_bytes else []
        return (
            f"{self.streams} stream{'s' * (self.streams > 1)}, prefetch {' and '.join(near + far) or 'off'}, "
            f"unpacking from {self.streamed_tiles + 1} tiles, tiles of at most {self.tile_tokens} tokens "
            f"in spans of {self.span_tokens}{'' if self.share_loads else ', a load for each product'}"
        )


# Timed on Zen 3, Skylake and Ice Lake. Arm has tiles like Zen 3's.
_USUAL_DEFAULT = Tuning(
    streams=3,
    near_bytes=800,
    far_bytes=0,
    far_attempts=0,
    streamed_tiles=1,
    tile_tokens=12,
    span_tokens=128,
    share_loads=1,
)
_ZEN_4_DEFAULT = _USUAL_DEFAULT._replace(
    streams=1, near_bytes=0, far_bytes=6144, far_attempts=3, streamed_tiles=2, share_loads=0
)


class Processor:
    def __init__(self, instruction_set: str, threads: int) -> None:
        self.instruction_set, self.threads = instruction_set, threads
        like_zen_4 = instruction_set in AVX512_WITH_VNNI and _native.cpu_model().startswith("amd")
        self.tuning = _ZEN_4_DEFAULT if like_zen_4 else _USUAL_DEFAULT
        self.tuned = False  # whether `tuning` was chosen by timing on this machine
        self.kernel_seconds: defaultdict[str, float] | None = None  # set it to have each kernel's time added up
