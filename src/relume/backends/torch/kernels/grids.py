"""Arithmetic for launches."""

from functools import cache

import torch
import triton

PROGRAMS = 512  # enough to fill an H100, at about four to each of its 132 multiprocessors
LEAST_SHARED_BYTES = 101_376  # for a program, at compute capability 8.6, 8.9 and 12.0


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@cache
def shared_bytes(device: torch.device) -> int:
    """The shared memory beyond which Triton refuses a launch. Its interpreter gets the tiles of the smallest card."""
    if device.type != "cuda":
        return LEAST_SHARED_BYTES
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"])


def stages_within(room: int, stage_bytes: int) -> int:
    """How many turns of a loop can have their tiles in shared memory at once, up to Triton's default of 3."""
    return max(0, min(3, room // stage_bytes))
