"""Arithmetic for launches."""

PROGRAMS = 512  # enough to fill an H100, at about four to each of its 132 multiprocessors


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
